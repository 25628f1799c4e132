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
    if (reach == Reach::all)
      pages = std::min(pages, shared.pages + (room - idle_in(i, shared)) / scale);
    if (reach == Reach::checkpoint && !room) pages = 0;
    if (reach == Reach::window && !pool->blocks && pages - device_.first_needed(i, pages) > room)
      pages = room;
  }
  do {
    found.host = {known, host_->served(known.first(pages))};
    found.shared = shared.first(std::min(shared.pages, found.host.hit.pages));
    pages = found.loaded() ? pages_that_may_fit(found) : found.host.hit.pages;
  } while (pages < found.host.hit.pages);
}

// Pools of one Blocks must fit together. One page less saves at most a page of each.
int64_t PrefixCache::pages_that_may_fit(const Lookup& found) {
  Blocks* blocks = host_->store.blocks;
  if (!blocks) return found.host.hit.pages;
  int64_t lacking = -blocks->stock.available(), each = 0;
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    lacking += needs_to_load(i, found);
    each += device_.columns[i].scale;
  }
  if (lacking <= 0) return found.host.hit.pages;
  return std::max<int64_t>(found.host.hit.pages - (lacking + each - 1) / each, 0);
}

int64_t PrefixCache::needs_to_load(size_t column, const Lookup& found) {
  int64_t pages = found.host.hit.pages, scale = device_.columns[column].scale;
  if (device_.columns[column].reach != Reach::all)
    return pages * scale - device_.first_needed(column, pages);
  return idle_in(column, found.shared) + (pages - found.shared.pages) * scale;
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
                          const std::string& salt, Site site) {
  int64_t pages = leases[0]->tokens() / device_.page_size;
  // The load has evicted, so of the way that was found only the pages that it shares are sure.
  Prefix known = device_.root(salt);
  for (size_t i = 0; i < leases.size(); ++i) {
    if (const Run* last = DeviceTier::last_cached(*leases[i], shared * device_.columns[i].scale))
      known = {last->entry->node, shared};
  }
  Prefix prefix = device_.grow(device_.walk(known, ids, pages), ids, pages, salt);
  for (size_t i = 0; i < leases.size(); ++i) {
    leases[i]->ids.place = prefix.node, leases[i]->ids.in_tree = pages * device_.page_size;
    Adoption how{.visit = leases[i]->ids.on_device, .was_loaded = true};
    if (device_.columns[i].reach != Reach::checkpoint) {
      adopt(*leases[i], i, 0, prefix, how);
    } else if (lends_checkpoints_) {
      adopt_checkpoint(*leases[i], i, prefix, how, site);
    }
  }
  device_.prune(prefix.node);
}

void PrefixCache::mirror(const Insertion& insertion, Prefix prefix, Site site) {
  std::vector<int64_t> wanted(leases_.size());
  Lease* source = nullptr;
  for (size_t i = leases_.size(); i--;) {
    Reach reach = device_.columns[i].reach;
    if (leases_[i]) source = leases_[i];
    if (reach == Reach::all) continue;
    if (!leases_[i] || (reach == Reach::window && insertion.windows == Windows::none)) {
      wanted[i] = prefix.pages * device_.columns[i].scale;
    } else if (reach == Reach::window && insertion.windows == Windows::all) {
      wanted[i] = leases_[i]->pages().first();
    } else {
      wanted[i] = device_.first_needed(i, prefix.pages);
    }
  }
  if (source) copies_->add(prefix, std::move(wanted), *source, site);
}

}  // namespace kvpool::core
