#include "core/cache/host_copies.h"

namespace kvpool::core {

HostCopies::HostCopies(DeviceTier& device, HostTier& host)
    : device_(device), host_(host), blocks_(host.store.blocks) {
  if (blocks_) blocks_->on_resume = [this] { resume(); };
}

HostCopies::~HostCopies() {
  if (blocks_) blocks_->on_resume = nullptr, blocks_->has_waiting_copies = false;
}

void HostCopies::add(Prefix prefix, std::vector<int64_t> wanted, Lease& source, Site site) {
  if (try_copy(prefix, wanted, source.ids.on_host, source, site)) return;
  KnownIds ids{.place = prefix.node,
               .in_tree = prefix.pages * device_.page_size,
               .on_host = source.ids.on_host};
  waiting_.push_back({std::move(ids), prefix.node->root->salt, std::move(wanted), &source, site});
  blocks_->has_waiting_copies = true;
}

bool HostCopies::try_copy(Prefix prefix, std::span<const int64_t> wanted, Visit visit,
                          const Lease& source, Site site) {
  bool may_wait = blocks_ && blocks_->awaited_in == blocks_->step;
  std::vector<int64_t> from(wanted.size());
  for (size_t i = 0; i < from.size(); ++i) {
    from[i] = prefix.pages * device_.columns[i].scale;
    if (device_.columns[i].reach == Reach::all && !may_wait) continue;
    // As far back as the device has it without a gap.
    for (Run* run = device_.last_run(i, prefix);
         run && run->end() >= from[i] && from[i] > wanted[i]; run = earlier(*run)) {
      if (may_wait && blocks_->awaits_pass(*run)) return false;
      from[i] = std::max(run->start, wanted[i]);
    }
  }
  host_.mirror(prefix, std::move(from), visit, source, site);
  return true;
}

void HostCopies::resume() {
  std::erase_if(waiting_, [this](const Copy& copy) {
    int64_t pages = copy.ids.size() / device_.page_size;
    auto* node = static_cast<TokenNode*>(copy.ids.place.get());
    Prefix prefix = node->is_removed
                        ? device_.walk(device_.root(copy.salt), {all_of(copy.ids)}, pages)
                        : Prefix{node}.first(pages);
    return !prefix.pages ||
           try_copy(prefix, copy.wanted, copy.ids.on_host, *copy.source, copy.site);
  });
  blocks_->has_waiting_copies = !waiting_.empty();
}

}  // namespace kvpool::core
