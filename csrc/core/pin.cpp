// Work in flight, and the units that wait for it.
#include "core/ledger.h"
#include "core/shadow_pool.h"

namespace kvpool::core {
namespace {

void wait_for(Pin& pin, Lease& drain) {
  pin.drains.push_back(&drain);
  ++drain.waits;
}

}  // namespace

Ref<Pin> Ledger::pin(std::span<const Pinnable> items, std::string label, double timeout,
                     Site site) {
  if (!(timeout >= 0))
    bad_argument("timeout must be 0 seconds or more, got ", std::to_string(timeout));
  size_t count = 0;
  for (auto [owner, lease] : items) {
    require_mine(owner->ledger, lease ? "lease" : "owner");
    if (lease) require_live(*lease, "pinned", site);
    if (owner->ended()) [[unlikely]] {
      used_after_end(*owner, text("be pinned for ", quoted(label)), site);
    }
    count += lease ? 1 : owner->lease_count;
  }

  Ref<Pin> made = new Pin;
  Pin& pin = *made;
  pin.storage = std::make_unique_for_overwrite<Hold[]>(count);
  pin.holds = {pin.storage.get(), count};
  pin.owners.reserve(items.size());
  Hold* hold = pin.storage.get();
  auto cover = [&](Lease& lease) {
    *hold = {&lease, &pin, lease.holds, lease.size()};
    lease.holds = hold++;
  };
  for (auto [owner, lease] : items) {
    pin.owners.emplace_back(owner);
    ++owner->pins;
    if (lease) {
      cover(*lease);
    } else {
      for (Lease& held : owner->leases) cover(held);
    }
  }
  pin.label = std::move(label);
  pin.timeout = timeout;
  pin.since = now();
  pin.after_serial = serial_;
  pin.pinned = site;
  pins_.push_back(pin);
  ++pin.refs;
  if (watcher) watcher->note("pinned", pin, site);
  return made;
}

void Ledger::release(Pin& pin, Site site) {
  if (pin.released) [[unlikely]] {
    released_twice(*this, pin, site);
  }
  unpin(pin, site);
}

void Ledger::unpin(Pin& pin, Site site) {
  if (watcher) watcher->note("unpinned", pin, site);
  for (Hold& hold : pin.holds) {
    if (!hold.lease) continue;
    Hold** link = &hold.lease->holds;
    while (*link != &hold) link = &(*link)->next;
    *link = hold.next;
  }
  for (Ref<Lease>& drain : pin.drains) {
    if (--drain->waits == 0) end_drain(*drain);
  }
  for (Ref<Owner>& owner : pin.owners) --owner->pins;
  pin.owners.resize(std::min<size_t>(pin.owners.size(), 1));
  pin.drains.clear();
  pin.holds = {};
  pin.storage.reset();
  pin.released = true;
  pin.ended_at = site;
  orphans_ -= pin.dropped;
  pins_.remove(pin);
  Ref<Pin>::unref(pin);
}

// Cuts the range where the set of covering pins changes, so each unit waits for its own pins alone.
[[gnu::noinline]] void Ledger::give_up_pinned(Lease& lease, int64_t from, int64_t to, Site site) {
  while (from < to) {
    int64_t stop = to;
    bool covered = false;
    for (Hold* hold = lease.holds; hold; hold = hold->next) {
      if (hold->end <= from) continue;
      covered = true;
      stop = std::min(stop, hold->end);
    }
    if (!covered) return units_of(lease).drop(lease, from, to, site);

    Lease& drain = begin_drain(lease, stop - from, site);
    drain.units.assign(lease.units.begin() + from, lease.units.begin() + stop);
    drain.shared = std::clamp(lease.shared, from, stop) - from;
    drain.amount_spent = drain.size();
    for (Hold* hold = lease.holds; hold; hold = hold->next) {
      if (hold->end > from) wait_for(*hold->pin, drain);
    }
    units_of(lease).begin_draining(drain);
    from = stop;
  }
}

// Spending a lease that has no numbered units.
[[gnu::noinline]] void Ledger::discard(Lease& lease, Site site) {
  if (lease.kind == Kind::shadow) return static_cast<ShadowPool*>(lease.pool)->forget(lease, site);
  if (!lease.saved) return;  // it moved
  if (!lease.holds) return free_backup(lease);
  Lease& drain = begin_drain(lease, 0, site);
  drain.saved = std::move(lease.saved);
  drain.amount_spent = lease.amount();
  for (Hold* hold = lease.holds; hold; hold = hold->next) wait_for(*hold->pin, drain);
  store_of(lease).draining_ += drain.amount();
}

Lease& Ledger::begin_drain(Lease& lease, int64_t room, Site site) {
  Lease& drain = blank(*lease.owner, *lease.pool, room);
  drain.fate = lease.live() ? Fate::released : lease.fate;
  drain.serial = lease.serial;
  drain.acquired = lease.acquired;
  drain.spent = site;
  // Which units wait, and when each comes back, decides who gets them next.
  digest_.mix(drain.serial << 32 ^ room);
  return drain;
}

void Ledger::end_drain(Lease& drain) {
  digest_.mix(drain.serial << 32 ^ (drain.saved ? 0 : drain.units[0]));
  if (!drain.saved) return units_of(drain).end_draining(drain);
  store_of(drain).draining_ -= drain.amount();
  free_backup(drain);
}

void Ledger::free_backup(Lease& backup) {
  if (watcher) watcher->discarding(backup);
  store_of(backup).give(*backup.saved);
  backup.saved.reset();
}

}  // namespace kvpool::core
