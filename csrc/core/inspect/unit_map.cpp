#include "core/inspect/unit_map.h"

#include "core/pools/store.h"

namespace kvpool::core {
namespace {

// Calls `visit(keeper, units)` for each lease, and then for each drain.
template <class Visit>
void each_record(const Pool& pool, Visit visit) {
  auto visit_kept = [&](const Lease& backup, const Contents& saved) {
    for (const Saved::Part& part : static_cast<const Saved&>(saved).parts) {
      if (&part.pool->stock == &pool.stock) visit(Keeper{&backup, false}, part.kept);
    }
  };
  for (const Owner& owner : pool.ledger->owners()) {
    for (const Lease& lease : owner.leases) {
      if (&lease.pool->stock == &pool.stock) visit(Keeper{&lease, false}, lease.pages().held());
      if (lease.kind == Kind::backup) visit_kept(lease, *lease.contents());
    }
  }
  for (const Pin& pin : pool.ledger->pins()) {
    for (const Hold& hold : pin.holds) {
      if (hold.lease->kind == Kind::backup)
        each_drain(hold.drains,
                   [&](const Drain& drain) { visit_kept(*drain.lease, *drain.contents); });
      if (&hold.lease->pool->stock != &pool.stock) continue;
      each_drain(hold.drains, [&](const Drain& drain) {
        visit(Keeper{drain.lease.get(), true}, drain.pages.all());
      });
    }
  }
}

std::vector<Standing> standings_of(const Pool& pool, const IdleRuns& idle) {
  std::vector<Standing> all(pool.stock.capacity, Standing::free);
  idle.order.each([&](const Run& run) {
    for (Unit unit : run.units()) all[unit - 1] = Standing::cached;
    return true;
  });
  each_record(pool, [&](Keeper keeper, Units kept) {
    Standing standing = keeper.draining ? Standing::draining : Standing::held;
    for (Unit unit : kept) all[unit - 1] = std::min(all[unit - 1], standing);
  });
  return all;
}

}  // namespace

std::vector<Standing> UnitPool::standings() const { return standings_of(*this, idle); }
std::vector<Standing> Blocks::standings() const { return standings_of(*this, numbers.idle); }

std::vector<Usage> unit_map(const Pool& pool, int64_t units_per_cell) {
  constexpr int64_t Usage::* kCounts[] = {&Usage::held, &Usage::draining, &Usage::cached,
                                          &Usage::free};
  std::vector<Standing> states = pool.standings();
  std::vector<Usage> cells((states.size() + units_per_cell - 1) / units_per_cell);
  for (size_t i = 0; i < states.size(); ++i) {
    Usage& cell = cells[i / units_per_cell];
    ++cell.capacity;
    ++(cell.*kCounts[int(states[i])]);
  }
  return cells;
}

std::vector<Keeper> keepers(const UnitPool& pool, Unit unit) {
  std::vector<Keeper> found;
  each_record(pool, [&](Keeper keeper, Units kept) {
    if (std::ranges::count(kept, unit)) found.push_back(keeper);
  });
  return found;
}

// From the newest owner back, since it is usually their blocks that are asked for.
std::vector<std::pair<Ref<Lease>, std::vector<Unit>>> leases_with(const Blocks& blocks,
                                                                  std::span<const int64_t> ids) {
  std::vector<bool> wanted(blocks.stock.capacity + 1);
  int64_t left = 0;
  for (int64_t id : ids) {
    left += !wanted[within("a block", id, 1, blocks.stock.capacity)];
    wanted[id] = true;
  }
  std::vector<std::pair<Ref<Lease>, std::vector<Unit>>> found;
  for (Owner* owner = blocks.ledger->owners().back(); owner && left; owner = owner->prev) {
    for (Lease& lease : owner->leases) {
      if (&lease.pool->stock != &blocks.stock || !owner->handle) continue;
      std::vector<Unit> its;
      for (Unit unit : lease.pages().held()) {
        if (wanted[unit]) wanted[unit] = false, --left, its.push_back(unit);
      }
      if (!its.empty()) found.emplace_back(&lease, std::move(its));
    }
  }
  return found;
}

}  // namespace kvpool::core
