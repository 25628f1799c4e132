#include "core/shadow/shadow_pool.h"

namespace kvpool::core {

ShadowPool::ShadowPool(const PoolContext& context, std::string name, std::string noun,
                       int64_t capacity, int64_t first, int64_t page_size)
    : Pool(context, std::move(name), Kind::shadow, std::move(noun),
           within("units", capacity, 1, kMaxUnits)),
      first(within("first", first, 0, kMaxCount)),
      page_size(within("page_size", page_size, 1, kMaxPageSize)),
      slots_(capacity) {}

void ShadowPool::acquire(Owner& owner, Indices indices, Site site) {
  ledger->report_dropped();
  require_indices(owner, indices);
  if (auto taken = first_taken(indices)) handed_out_twice(owner, indices[*taken], site);
  add(owner, indices, "acquired", site);
}

void ShadowPool::deal(std::span<Owner* const> owners, Counts counts, Indices locations, Site site) {
  ledger->report_dropped();
  std::vector<int64_t> pages;
  std::vector<size_t> ends;  // of each owner's pages
  pages.reserve(locations.size() / page_size + owners.size());
  ends.reserve(owners.size());
  // A forward pass has emptied the caches. In a loop this short, the misses overlap.
  for (const Owner* owner : owners) {
    if (Lease* lease = lease_of(*owner)) __builtin_prefetch(lease->contents());
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    size_t count = within("each count", counts[i], 0, std::ssize(locations)), start = pages.size();
    for (int64_t at : locations.first(count)) {
      if (at % page_size == 0) pages.push_back(at / page_size);
    }
    locations = locations.subspan(count);
    require_indices(*owners[i], Indices(pages).subspan(start));
    ledger->require_open(*owners[i], *this, pages.size() - start, site);
    ends.push_back(pages.size());
  }
  if (!locations.empty()) bad_argument(counted(locations.size(), "location"), " went to nobody");
  if (auto taken = first_taken(pages)) {
    Owner& taker = *owners[std::ranges::upper_bound(ends, *taken) - ends.begin()];
    handed_out_twice(taker, pages[*taken], site);
  }
  for (size_t i = 0, start = 0; i < owners.size(); start = ends[i++]) {
    add(*owners[i], Indices(pages).subspan(start, ends[i] - start), "acquired", site);
  }
}

void ShadowPool::share(Owner& owner, Indices indices, Site site) {
  ledger->report_dropped();
  require_indices(owner, indices);
  add(owner, indices, "shared", site);
}

void ShadowPool::release(Owner& owner, Indices indices, Site site) {
  require_held(owner, indices, true, site);
  remove(owner, indices, false, site);
}

void ShadowPool::transfer(Owner& from, Owner& to, Indices indices, Site site) {
  require_held(from, indices, false, site);
  add(to, indices, "took over", site);
  remove(from, indices, true, site);
}

std::vector<Owner*> ShadowPool::holders(int64_t index) const {
  within("index", index, first, first + stock.capacity - 1);
  std::vector<Owner*> owners;
  for (const Claim* claim : claims(index)) {
    owners.insert(owners.end(), claim->count, claim->lease->owner.get());
  }
  return owners;
}

std::vector<int64_t> ShadowPool::held_by(const Owner& owner) const {
  ledger->require_mine(owner.ledger, "owner");
  std::vector<int64_t> indices;
  const Lease* lease = lease_of(owner);
  if (!lease) return indices;
  for (int64_t i = 0; i < stock.capacity; ++i) {
    if (slots_[i].claim.lease == lease)
      indices.insert(indices.end(), slots_[i].claim.count, first + i);
  }
  for (auto& [key, claim] : more_) {
    if (claim.lease == lease) indices.insert(indices.end(), claim.count, key.first);
  }
  std::ranges::sort(indices);
  return indices;
}

std::optional<size_t> ShadowPool::first_stray(std::span<Owner* const> owners, Indices indices) {
  std::vector<const Lease*> leases;
  for (const Owner* owner : owners) leases.push_back(lease_of(*owner));
  for (size_t at = 0; at < indices.size(); ++at) {
    auto holds = [&](const Lease* lease) { return claim(indices[at], lease) != nullptr; };
    if (!has(indices[at]) || std::ranges::none_of(leases, holds)) return at;
  }
  return {};
}

void ShadowPool::require_indices(const Owner& owner, Indices indices) const {
  ledger->require_mine(owner.ledger, "owner");
  for (int64_t index : indices) {
    if (has(index)) continue;
    bad_argument("the ", noun, "s of ", quoted(name), " are numbered from ", first, " to ",
                 first + stock.capacity - 1, ", got ", index);
  }
}

std::optional<size_t> ShadowPool::first_taken(Indices indices) {
  size_t checked = 0;
  for (; checked < indices.size(); ++checked) {
    Slot& slot = slots_[indices[checked] - first];
    if (slot.holds || slot.pins || std::exchange(slot.arriving, true)) break;
  }
  for (int64_t index : indices.first(checked)) slots_[index - first].arriving = false;
  return checked < indices.size() ? std::optional(checked) : std::nullopt;
}

void ShadowPool::require_held(Owner& owner, Indices indices, bool frees, Site site) {
  require_indices(owner, indices);
  const Lease* lease = lease_of(owner);
  std::optional<int64_t> pinned;
  size_t checked = 0;
  for (; checked < indices.size(); ++checked) {
    const Slot& slot = slots_[indices[checked] - first];
    Claim* held = claim(indices[checked], lease);
    if (!held || held->leaving == held->count) break;
    if (++held->leaving == slot.holds && slot.pins && !pinned) pinned = indices[checked];
  }
  for (int64_t index : indices.first(checked)) claim(index, lease)->leaving = 0;
  const char* verb = frees ? "released" : "handed on";
  if (checked < indices.size()) not_held(owner, indices[checked], verb, site);
  if (frees && pinned) in_flight(owner, *pinned, verb, "by", site);
}

Lease* ShadowPool::lease_of(const Owner& owner) const {
  for (Lease& lease : owner.leases) {
    if (lease.pool == this) return &lease;
  }
  return nullptr;
}

ShadowPool::Claim* ShadowPool::claim(int64_t index, const Lease* lease) {
  Slot& slot = slots_[index - first];
  if (!lease) return nullptr;
  if (slot.claim.lease == lease) return &slot.claim;
  if (slot.holds == slot.claim.count) return nullptr;
  auto found = more_.find({index, lease});
  return found == more_.end() ? nullptr : &found->second;
}

std::vector<const ShadowPool::Claim*> ShadowPool::claims(int64_t index) const {
  const Slot& slot = slots_[index - first];
  std::vector<const Claim*> found;
  if (slot.claim.lease) found.push_back(&slot.claim);
  if (slot.holds == slot.claim.count) return found;
  for (auto& [key, claim] : more_) {
    if (key.first == index) found.push_back(&claim);
  }
  std::ranges::sort(found, {}, [](const Claim* claim) { return claim->lease->serial; });
  return found;
}

void ShadowPool::add(Owner& owner, Indices indices, const char* what, Site site) {
  ledger->require_open(owner, *this, std::ssize(indices), site);
  if (indices.empty()) return;
  Lease* lease = lease_of(owner);
  if (!lease) {
    Ledger::Grant grant(*ledger, owner, site);
    lease = &grant.with(*this, std::make_unique<Contents>());
    grant.keep();
  }
  for (int64_t index : indices) {
    Slot& slot = slots_[index - first];
    Claim* held = claim(index, lease);
    if (!held)
      held = &((slot.claim.lease ? more_[{index, lease}] : slot.claim) = {lease, 0, 0, site});
    ++held->count;
    unheld(slot) -= slot.holds++ == 0;
    ++lease->contents()->amount;
    ledger->record(lease->serial << 32 ^ index);
  }
  ledger->note(what, *lease, std::ssize(indices), site);
}

void ShadowPool::remove(Owner& owner, Indices indices, bool transferred, Site site) {
  if (indices.empty()) return;
  Lease& lease = *lease_of(owner);
  for (int64_t index : indices) drop(index, lease, transferred, site);
  ledger->note(transferred ? "handed on" : "released", lease, std::ssize(indices), site);
  if (lease.amount() == 0) ledger->release(lease, site);
}

void ShadowPool::drop(int64_t index, const Lease& lease, bool transferred, Site site) {
  Slot& slot = slots_[index - first];
  Claim& held = *claim(index, &lease);
  slot.last_owner = lease.owner;
  slot.last_acquired = held.site;
  slot.last_released = site;
  slot.last_transferred = transferred;
  unheld(slot) += --slot.holds == 0;
  --lease.contents()->amount;
  ledger->record(~lease.serial << 32 ^ index);
  if (--held.count) return;
  if (&held == &slot.claim) {
    held = {};
  } else {
    more_.erase({index, &lease});
  }
}

void ShadowPool::take_back(Contents& holds, Parting parting) {
  if (holds.amount == 0) return;
  for (int64_t index : held_by(*parting.lease->owner))
    drop(index, *parting.lease, false, parting.site);
}

std::vector<Standing> ShadowPool::standings() const {
  std::vector<Standing> all;
  for (const Slot& slot : slots_) {
    all.push_back(slot.holds ? Standing::held : slot.pins ? Standing::draining : Standing::free);
  }
  return all;
}

}  // namespace kvpool::core
