// Finding a prefix in the cache, and handing it out.
#include "core/cache/prefix_cache.h"

namespace kvpool::core {
namespace {

// Keeps them from being evicted to make room for their own copies.
class HeldCheckpoints {
 public:
  ~HeldCheckpoints() {
    for (auto [pool, slot] : held_) pool->sharing.drop({&slot, 1});
  }
  void add(UnitPool& pool, const Run& checkpoint) {
    held_.emplace_back(&pool, checkpoint.units()[0]);
    pool.sharing.hold(checkpoint.units());
  }

 private:
  std::vector<std::pair<UnitPool*, Unit>> held_;
};

}  // namespace

bool PrefixCache::match(Owner& owner, TokenIds ids, const std::string& salt, int64_t limit,
                        std::vector<Ref<Lease>>& out, Site site) {
  ledger_.report_dropped();
  ledger_.require_awake();
  ledger_.require_mine(owner.ledger, "owner");
  if (owner.ended()) used_after_end(owner, "acquire a cached prefix", site);
  Lookup found = look_up(ids, salt, limit);
  Prefix hit = found.device.hit;
  int64_t loaded = found.loaded();
  ledger_.admission.begin();
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    if (copies_state(i, hit) && !loaded) ledger_.admission.want(*device_.columns[i].pool, 1);
  }
  if (!ledger_.admission.fits()) return false;

  Visit on_device, on_host;
  if (device_.history) {
    int64_t pages = ids.size() / device_.page_size;
    on_device = device_.visit(device_.walk(found.device.known, ids, pages), loaded ? Prefix() : hit,
                              ids, salt);
  }
  out.resize(device_.columns.size());
  Origin origin{ledger_.epoch(), shared_salt(salt)};
  int64_t tokens = (hit.pages + loaded) * device_.page_size;
  Ledger::Grant grant(ledger_, owner, site);
  ledger_.record(hit.pages ? hit.node->serial << 32 ^ hit.pages : 0);
  for (size_t i = 0; i < out.size(); ++i) {
    UnitPool& pool = *device_.columns[i].pool;
    out[i] = &grant.resume(pool, {tokens, tokens, origin}, pool.window_start(tokens));
    if (hit.pages && !loaded) out[i]->ids.place = hit.node, out[i]->ids.in_tree = tokens;
    if (hit.pages && !loaded && !copies_state(i, hit)) share(grant, *out[i], i, hit, site);
  }
  if (loaded) {
    load(grant, out, found, site);
  } else {
    fill_states(grant, out, hit, site);
  }
  grant.keep();
  // Only now, since it moves the tree's nodes.
  Prefix known = found.host.known;
  int64_t used = std::min(known.pages, hit.pages + loaded);
  if (host_ && host_->history) {
    known = host_->walk(known, ids, ids.size() / device_.page_size);
    on_host = host_->visit(known, used, ids, salt);
  }
  for (const Ref<Lease>& lease : out)
    lease->ids.on_device = on_device, lease->ids.on_host = on_host;
  if (loaded) recache(out, found.shared.pages, ids, salt, site);
  if (host_) host_->touch(known.first(used));
  ledger_.hits.asked += ids.size();
  ledger_.hits.found += tokens;
  ledger_.hits.on_host += loaded * device_.page_size;
  return true;
}

Probe PrefixCache::probe(TokenIds ids, const std::string& salt, int64_t limit) {
  Lookup found = look_up(ids, salt, limit);
  Prefix hit = found.device.hit;
  int64_t loaded = found.loaded(), size = device_.page_size;
  int64_t known = std::max(found.device.known.pages, found.host.known.pages);
  Probe probe{(hit.pages + loaded) * size, loaded * size, known * size, {}};
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    probe.needs.push_back(loaded                 ? needs_to_load(i, found)
                          : copies_state(i, hit) ? 1
                                                 : idle_in(i, hit));
  }
  return probe;
}

// Of the units that a hit needs, those that nobody holds.
int64_t PrefixCache::idle_in(size_t column, Prefix hit) {
  int64_t from = device_.first_needed(column, hit.pages),
          to = hit.pages * device_.columns[column].scale, idle = 0;
  for (const Run* run : runs_of(column, hit)) {
    if (run->unused()) idle += std::min(run->end(), to) - std::max(run->start, from);
  }
  return idle;
}

PrefixCache::Lookup PrefixCache::look_up(TokenIds ids, const std::string& salt, int64_t limit) {
  require_count("limit", limit);
  int64_t most_pages = std::clamp<int64_t>(ids.size() - 1, 0, limit) / device_.page_size;
  Prefix known = device_.walk(device_.root(salt), ids, most_pages);
  Lookup found{{known, device_.served(known)}, {}, {}};
  if (host_) find_on_host(found, ids, salt, most_pages);
  return found;
}

// Those that a hit needs of a pool, from the last to the first. The two ends may have more.
std::span<Run*> PrefixCache::runs_of(size_t column, Prefix hit) {
  runs_.clear();
  int64_t from = device_.first_needed(column, hit.pages);
  if (from == hit.pages * device_.columns[column].scale) return runs_;
  for (Run* run = device_.last_run(column, hit); run && run->end() > from; run = earlier(*run)) {
    runs_.push_back(run);
  }
  return runs_;
}

// Whether the request gets a slot of its own.
bool PrefixCache::copies_state(size_t column, Prefix hit) const {
  return device_.columns[column].reach == Reach::checkpoint && !(lends_checkpoints_ && hit.pages);
}

void PrefixCache::share(Ledger::Grant& grant, Lease& lease, size_t column, Prefix hit, Site site) {
  std::span<Run*> runs = runs_of(column, hit);
  int64_t from = device_.first_needed(column, hit.pages),
          to = hit.pages * device_.columns[column].scale;
  if (!runs.empty() && runs.back()->start < from)
    runs.back() = &units_of(lease).sharing.split(*runs.back(), from);
  for (size_t i = runs.size(); i--;) {
    grant.share(lease, runs[i]->units().first(std::min(runs[i]->end(), to) - runs[i]->start));
  }
  ledger_.note("shared", lease, lease.amount(), site);
}

void PrefixCache::fill_states(Ledger::Grant& grant, std::span<Ref<Lease>> leases, Prefix hit,
                              Site site) {
  // If a checkpoint's slot is the only one to be had, the request gets it, bytes and all. That
  // cannot be undone, so it comes after all that can fail.
  std::vector<size_t> claims;
  {
    HeldCheckpoints held;
    for (size_t i = 0; i < leases.size() && hit.pages; ++i) {
      if (copies_state(i, hit)) held.add(*device_.columns[i].pool, *device_.last_run(i, hit));
    }
    for (size_t i = 0; i < leases.size(); ++i) {
      if (!copies_state(i, hit)) continue;
      UnitPool& pool = *device_.columns[i].pool;
      if (!ledger_.admission.admit(pool, 1)) {
        claims.push_back(i);
      } else if (hit.pages) {
        grant.fill_from(*leases[i], device_.last_run(i, hit)->units());
      } else {
        grant.fill(*leases[i]);
        pool.zero(leases[i]->slot());
      }
    }
  }
  for (size_t i : claims) {
    grant.fill_with(*leases[i], device_.columns[i].pool->claim(*device_.last_run(i, hit)));
    if (ledger_.watcher) ledger_.watcher->checkpointed(*leases[i], false, site);
  }
}

}  // namespace kvpool::core
