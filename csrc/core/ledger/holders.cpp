#include "core/ledger/holders.h"

#include <algorithm>
#include <unordered_set>

#include "core/ledger/ledger.h"
#include "core/pools/store.h"

namespace kvpool::core {

Holder holder(const Owner& owner) {
  const Lease& oldest = *owner.leases.front();
  Holder out{false, owner.name, {}, oldest.since, oldest.acquired, owner.orphaned(), {}};
  for (const Lease& lease : owner.leases) {
    out.holdings.push_back({lease.pool, lease.amount(), lease.acquired});
    if (lease.kind != Kind::backup) continue;
    for (const Saved::Part& part : saved_in(lease).parts) {
      if (!part.kept.empty())
        out.holdings.push_back({part.pool, std::ssize(part.kept), lease.acquired});
    }
  }
  return out;
}

Holder holder(const Pin& pin) {
  Holder out{true, {pin.label}, {}, pin.since, pin.pinned, pin.dropped, {}};
  for (const Hold& hold : pin.holds) {
    if (hold.lease->spent() && !hold.covered()) continue;
    auto holding = std::ranges::find(out.holdings, hold.lease->pool, &Holding::pool);
    if (holding == out.holdings.end()) {
      holding = out.holdings.insert(holding, {hold.lease->pool, 0, pin.pinned});
    }
    holding->amount += hold.covered();
  }
  if (pin.cover) out.holdings.push_back({pin.cover->pool, pin.cover->amount, pin.pinned});
  std::unordered_set<const Owner*> seen;  // one may have been named twice
  for (const Ref<Owner>& owner : pin.owners) {
    if (seen.insert(owner.get()).second) out.owners.push_back(owner->name);
  }
  return out;
}

std::vector<Holder> holders(const Ledger& ledger, const Pool* only) {
  std::vector<const Owner*> owners;
  for (const Owner& owner : ledger.owners()) {
    if (owner.lease_count) owners.push_back(&owner);
  }
  // Leases read a coarse clock, so among themselves they go by serial.
  std::ranges::sort(owners, {}, [](const Owner* owner) { return owner->leases.front()->serial; });
  std::vector<Holder> out;
  const Pin* pin = ledger.pins().front();
  for (const Owner* owner : owners) {
    for (; pin && pin->after_serial < owner->leases.front()->serial; pin = pin->next) {
      out.push_back(holder(*pin));
    }
    out.push_back(holder(*owner));
  }
  for (; pin; pin = pin->next) out.push_back(holder(*pin));
  if (!only) return out;
  for (Holder& holder : out) {
    std::erase_if(holder.holdings,
                  [&](Holding held) { return &held.pool->stock != &only->stock || !held.amount; });
  }
  std::erase_if(out, [](const Holder& holder) { return holder.holdings.empty(); });
  return out;
}

}  // namespace kvpool::core
