// Orphans, zombies and stalled pins.
#include "core/ledger/ledger.h"

namespace kvpool::core {

std::optional<Violation> Ledger::drop(Owner& owner, Site site) {
  if (owner.ended()) return {};
  if (owner.lease_count == 0) {
    end(owner, Ending::dropped, site);
    return {};
  }
  lose(owner, Loss::dropped, site);
  unreported_ = true;
  return orphaned(*this, {{&owner}, {}});
}

std::optional<Violation> Ledger::drop(Pin& pin, Site site) {
  if (pin.released) return {};
  auto matters = [](const Hold& hold) { return !hold.lease->spent() || hold.covered(); };
  if (!pin.cover && std::ranges::none_of(pin.holds, matters)) {
    unpin(pin, site);  // it covers nothing, so nothing is lost
    return {};
  }
  pin.dropped = true;
  pin.ended_at = site;
  ++orphans_;
  unreported_ = true;
  return orphaned(*this, {{}, {&pin}});
}

void Ledger::throw_unreported() {
  unreported_ = false;
  Orphans dropped = orphans();
  std::erase_if(dropped.owners, [](auto& owner) { return owner->loss != Loss::dropped; });
  if (!dropped.owners.empty() || !dropped.pins.empty()) throw orphaned(*this, std::move(dropped));
}

Findings Ledger::check(std::optional<std::span<Owner* const>> live, int64_t grace, Site site) {
  require_count("grace", grace);
  timeline.step(pools_);
  Findings findings;
  Owner* first_zombie = nullptr;
  int64_t zombies = 0;
  if (live && (orphans_ || !roll_.is(*live))) first_zombie = call_roll(*live, grace, zombies, site);
  if (orphans_) findings.violations.push_back(orphaned(*this, orphans()));
  if (zombies) findings.violations.push_back(zombie(*first_zombie, zombies - 1, site));

  int64_t time = pins_.empty() ? 0 : now();
  for (Pin& pin : pins_) {
    if (!pin.warned && double(time - pin.since) > pin.timeout * 1e9)
      findings.stalled.push_back(&pin);
  }
  return findings;
}

// Marks the orphans, counts the zombies, and returns the first of those.
Owner* Ledger::call_roll(std::span<Owner* const> live, int64_t grace, int64_t& zombies, Site site) {
  for (Owner* owner : live) require_mine(owner->ledger, "owner");
  const uint64_t check = ++checks_;
  Owner* first_zombie = nullptr;
  int64_t holding = 0;
  bool all_open = true;
  for (Owner* owner : live) {
    if (std::exchange(owner->listed_at, check) == check) continue;
    holding += owner->lease_count != 0;
    if (owner->orphaned()) [[unlikely]] {
      find(*owner);
    }
    if (owner->ended()) [[unlikely]] {
      all_open = false;
      if (!owner->pins && ++owner->zombie_checks > grace && zombies++ == 0) first_zombie = owner;
    }
  }
  if (holding != holding_) [[unlikely]] {
    for (Owner& owner : open_) {
      bool missed = owner.lease_count && owner.listed_at != check && !owner.orphaned();
      if (missed) lose(owner, Loss::unlisted, site);
    }
  } else if (all_open) {
    roll_.keep(live);
  }
  return first_zombie;
}

std::vector<Ref<Owner>> Ledger::reclaim(const Orphans& orphans, bool pins, Site site) {
  std::vector<Ref<Owner>> retired;
  for (const Ref<Owner>& owner : orphans.owners) {
    if (owner->orphaned() && retire(*owner, site)) retired.push_back(owner);
  }
  for (const Ref<Pin>& pin : orphans.pins) {
    if (pins && !pin->released) unpin(*pin, site);
  }
  return retired;
}

void Ledger::lose(Owner& owner, Loss loss, Site site) {
  orphans_ += !owner.orphaned();
  owner.loss = loss;
  owner.lost_at = site;
}

void Ledger::find(Owner& owner) {
  --orphans_;
  owner.loss = Loss::none;
}

Orphans Ledger::orphans() const {
  Orphans found;
  for (Owner& owner : open_) {
    if (owner.orphaned()) found.owners.push_back(&owner);
  }
  for (Pin& pin : pins_) {
    if (pin.dropped) found.pins.push_back(&pin);
  }
  return found;
}

}  // namespace kvpool::core
