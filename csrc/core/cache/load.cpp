// Between the prefix cache's two tiers.
#include "core/cache/prefix_cache.h"

namespace kvpool::core {

// The longest prefix that the host can serve and the device has room for.
void PrefixCache::find_on_host(Lookup& found, TokenIds ids, const std::string& salt,
                               int64_t most_pages) {
  Prefix known = host_->walk(host_->root(salt), ids, most_pages);
  Prefix shared = found.device.known.first(std::min(found.device.known.pages, known.pages));
  int64_t pages = known.pages;
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    auto [pool, reach, scale] = device_.columns[i];
    int64_t room = pool->stock.available();
    if (reach == Reach::all) pages = std::min(pages, shared.pages + room - idle_in(i, shared));
    if (reach == Reach::window && pages - device_.first_needed(i, pages) > room) pages = room;
  }
  Prefix hit = host_->served(known.first(pages));
  found.host = {known, hit};
  found.shared = shared.first(std::min(shared.pages, hit.pages));
}

int64_t PrefixCache::needs_to_load(size_t column, const Lookup& found) {
  if (device_.columns[column].reach != Reach::all)
    return found.host.hit.pages - device_.first_needed(column, found.host.hit.pages);
  return idle_in(column, found.shared) + found.host.hit.pages - found.shared.pages;
}

void PrefixCache::load(Ledger::Grant& grant, std::span<Ref<Lease>> leases, const Lookup& found,
                       Site site) {
  // Every pool's share is held before any pool evicts.
  for (size_t i = 0; i < leases.size() && found.shared.pages; ++i) {
    if (device_.columns[i].reach == Reach::all) share(grant, *leases[i], i, found.shared, site);
  }
  for (size_t i = 0; i < leases.size(); ++i) {
    Lease& lease = *leases[i];
    UnitPool& pool = units_of(lease);
    ledger_.admission.admit(pool, pool.units_for(lease.tokens()) - lease.pages().size());
    grant.fill(lease);
    host_->load(lease, i, found.host.hit, site);
  }
}

// The pages that were loaded are cached on the device again, for the next request to share.
void PrefixCache::recache(std::span<Ref<Lease>> leases, int64_t shared, TokenIds ids,
                          const std::string& salt) {
  int64_t pages = leases[0]->tokens() / device_.page_size;
  // The load has evicted, so of the way that was found only the pages that it shares are sure.
  Prefix known = device_.root(salt);
  for (const Ref<Lease>& lease : leases) {
    if (const Run* last = DeviceTier::last_cached(*lease, shared))
      known = {last->entry->node, shared};
  }
  Prefix prefix = device_.grow(device_.walk(known, ids, pages), ids, pages, salt);
  for (size_t i = 0; i < leases.size(); ++i) {
    leases[i]->ids = {prefix.node, pages * device_.page_size};
    if (device_.columns[i].reach != Reach::checkpoint) adopt(*leases[i], i, 0, prefix);
  }
  device_.prune(prefix.node);
}

void PrefixCache::mirror(const Insertion& insertion, Prefix prefix, Site site) {
  std::vector<int64_t> from(leases_.size(), prefix.pages);
  for (size_t i = 0; i < leases_.size(); ++i) {
    Reach reach = device_.columns[i].reach;
    if (!leases_[i] || reach == Reach::all) continue;
    if (reach == Reach::window && insertion.windows == Windows::none) continue;
    int64_t wanted = reach == Reach::window && insertion.windows == Windows::all
                         ? leases_[i]->pages().first()
                         : device_.first_needed(i, prefix.pages);
    for (Run* run = device_.last_run(i, prefix); run && run->end() >= from[i] && from[i] > wanted;
         run = earlier(*run))
      from[i] = std::max(run->start, wanted);
  }
  host_->mirror(prefix, std::move(from), *insertion.seqs[0], site);
}

}  // namespace kvpool::core
