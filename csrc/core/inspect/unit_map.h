// Where single units stand. These scan a whole pool, and are for reports.
#pragma once

#include "core/ledger/ledger.h"

namespace kvpool::core {

// The use of each run of `units_per_cell` neighbouring units.
std::vector<Usage> unit_map(const Pool& pool, int64_t units_per_cell);

struct Keeper {
  const Lease* lease;
  bool draining;
};

// The leases that hold a unit, and then those that gave it up under a pin.
std::vector<Keeper> keepers(const UnitPool& pool, Unit unit);

// Leases that have some of these blocks, and which. Each block comes under one lease at most.
std::vector<std::pair<Ref<Lease>, std::vector<Unit>>> leases_with(const Blocks& blocks,
                                                                  std::span<const int64_t> ids);

}  // namespace kvpool::core
