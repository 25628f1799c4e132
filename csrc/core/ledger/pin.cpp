// Work in flight, and the units that wait for it.
#include "core/ledger/ledger.h"

namespace kvpool::core {
namespace {

[[noreturn, gnu::cold, gnu::noinline]] void refuse_pin(const Ledger& ledger, Pinnable item,
                                                       const std::string& label, Site site) {
  ledger.require_mine(item.owner->ledger, item.lease ? "lease" : "owner");
  if (item.lease) require_live(*item.lease, "pinned", site);
  used_after_end(*item.owner, text("be pinned for ", quoted(label)), site);
}

Pinnable named(Pinnable item) { return item; }
Pinnable named(Owner* owner) { return {owner, nullptr}; }

}  // namespace

Ref<Pin> Ledger::pin_each(auto items, std::string&& label, double timeout, Site site, bool fills) {
  if (!(timeout >= 0))
    bad_argument("timeout must be 0 seconds or more, got ", std::to_string(timeout));
  size_t count = 0;
  for (auto item : items) {
    auto [owner, lease] = named(item);
    if (owner->ledger != this || owner->ended() || (lease && !lease->live())) [[unlikely]] {
      refuse_pin(*this, {owner, lease}, label, site);
    }
    count += lease ? 1 : owner->lease_count;
  }

  Ref<Pin> made = new Pin;
  Pin& pin = *made;
  if (spare_holds_.capacity() <= 2 * count) pin.holds.swap(spare_holds_);
  pin.holds.reserve(count);
  pin.owners.reserve(items.size());
  cover(pin, items);
  pin.serial = ++pin_serial_;
  pin.label = std::move(label);
  pin.timeout = timeout;
  pin.fills = fills;
  pin.since = now();
  pin.after_serial = serial_;
  pin.pinned = site;
  pins_.push_back(pin);
  ++pin.refs;
  if (watcher) watcher->note("pinned", pin, site);
  return made;
}

Ref<Pin> Ledger::pin(std::span<const Pinnable> items, std::string label, double timeout, Site site,
                     bool fills) {
  return pin_each(items, std::move(label), timeout, site, fills);
}

Ref<Pin> Ledger::pin(std::span<Owner* const> owners, std::string label, double timeout, Site site,
                     bool fills) {
  return pin_each(owners, std::move(label), timeout, site, fills);
}

// The lists have room. As locals that are known to, their ends stay in registers.
[[gnu::noinline, gnu::flatten]] void Ledger::cover(Pin& pin, auto items) {
  auto holds = std::move(pin.holds);
  auto owners = std::move(pin.owners);
  auto add = [](auto& list, auto... fields) -> auto& {
    if (list.size() == list.capacity()) __builtin_unreachable();
    return list.emplace_back(fields...);
  };
  auto hold = [&](Lease& lease, int64_t amount) {
    Hold* older = lease.holds_;
    if (older && older->pin == &pin) return;  // it was named twice
    lease.holds_ = &add(holds, &lease, &pin, older, nullptr, nullptr, lease.pages_.size(), amount);
    if (older) older->newer = lease.holds_;
  };
  for (auto item : items) {
    auto [owner, lease] = named(item);
    ++owner->pins;
    add(owners, owner);
    if (lease) {
      hold(*lease, lease->amount());
      continue;
    }
    for (Lease& held : owner->leases) {
      if (held.kind == Kind::kv) [[likely]] {
        hold(held, held.pages_.count());
      } else if (!held.progress_.is_capture) {
        hold(held, held.amount());
      }
    }
  }
  pin.holds = std::move(holds);
  pin.owners = std::move(owners);
}

void Ledger::release(Pin& pin, Site site) {
  if (pin.released) [[unlikely]] {
    released_twice(*this, pin, site);
  }
  unpin(pin, site);
}

// One pass over each list, from its end.
[[gnu::noinline]] void Ledger::uncover(Pin& pin) {
  auto holds = std::move(pin.holds);
  for (; !holds.empty(); holds.pop_back()) {
    Hold& hold = holds.back();
    if (hold.older) hold.older->newer = hold.newer;
    (hold.newer ? hold.newer->older : hold.lease->holds_) = hold.older;
    if (hold.drains) [[unlikely]] {
      hand_down(hold);
    }
  }
  spare_holds_ = std::move(holds);
  auto owners = std::move(pin.owners);
  for (; owners.size() > 1; owners.pop_back()) --owners.back()->pins;
  if (!owners.empty()) --owners[0]->pins;
  pin.owners = std::move(owners);
}

void Ledger::unpin(Pin& pin, Site site) {
  if (watcher) watcher->note("unpinned", pin, site);
  uncover(pin);
  if (!drained_.empty()) end_drains();
  pin.cover.reset();
  pin.released = true;
  pin.ended_at = site;
  orphans_ -= pin.dropped;
  pins_.remove(pin);
  Ref<Pin>::unref(pin);
}

// Cuts the range where the set of covering pins changes, so each unit waits for its own pins alone.
[[gnu::noinline]] void Ledger::give_up_pinned(Lease& lease, int64_t from, int64_t to, Site site) {
  Hold* hold = lease.holds_;
  while (hold->older && hold->older->end > from) hold = hold->older;
  for (; hold && from < to; hold = hold->newer) {
    int64_t stop = std::min(hold->end, to);
    if (stop <= from) continue;
    Drain& drain = begin_drain(lease, *hold, stop - from, site);
    drain.pages = lease.pages_.slice(from, stop);
    units_of(lease).begin_draining(drain);
    from = stop;
  }
  if (from < to) units_of(lease).drop(lease.pages_, from, to, {&lease, lease.fate_, site});
}

[[gnu::noinline]] void Ledger::give_up_contents(Lease& lease, Site site) {
  if (Hold* oldest = lease.holds_; oldest && lease.pool->drains()) {
    while (oldest->older) oldest = oldest->older;
    begin_drain(lease, *oldest, 0, site).contents = std::move(lease.contents_);
    lease.pool->stock.draining += lease.amount();
  } else {
    lease.pool->take_back(*lease.contents_, {&lease, lease.fate_, site});
    lease.contents_.reset();
  }
}

Drain& Ledger::begin_drain(Lease& lease, const Hold& oldest, int64_t units, Site site) {
  auto* drain = new Drain{&lease, lease.fate_, site, ++drain_serial_, oldest.pin->serial};
  lease.holds_->drains = merge(lease.holds_->drains, drain);
  // Which units wait, and when each comes back, decides who gets them next.
  record(lease.serial << 32 ^ units);
  return *drain;
}

// Sets aside the drains that waited for this pin last, and leaves the others to the pin before it.
[[gnu::noinline]] void Ledger::hand_down(Hold& hold) {
  Drain* heap = hold.drains;
  while (heap && (!hold.older || heap->oldest_pin > hold.older->pin->serial)) {
    drained_.emplace_back(std::exchange(heap, merge(heap->left, heap->right)));
  }
  if (heap) hold.older->drains = merge(hold.older->drains, heap);
}

// In the order in which they began, since ranks may have listed a pin's items in different orders.
[[gnu::noinline]] void Ledger::end_drains() {
  std::ranges::sort(drained_, {}, &Drain::serial);
  for (auto& drain : drained_) {
    Lease& lease = *drain->lease;
    record(lease.serial << 32 ^ (drain->contents ? 0 : drain->pages[0]));
    if (drain->contents) {
      lease.pool->stock.draining -= drain->amount();
      lease.pool->take_back(*drain->contents, drain->parting());
    } else {
      units_of(lease).end_draining(*drain);
      if (Blocks* blocks = units_of(lease).blocks) blocks->resume_copies();
    }
  }
  drained_.clear();
}

}  // namespace kvpool::core
