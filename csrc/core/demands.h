#pragma once

#include <optional>

#include "core/unit_pool.h"

namespace kvpool::core {

// What one call needs from each pool, added up before anything is taken.
class Demands {
 public:
  struct Demand {
    UnitPool* pool;
    int64_t wanted = 0;
    int64_t returning = 0;  // units that the call itself frees first
    int64_t kept = 0;       // units that its sequences go on holding
  };

  void clear() { demands_.clear(); }

  Demand& of(UnitPool& pool) {
    for (Demand& demand : demands_) {
      if (demand.pool == &pool) return demand;
    }
    return demands_.emplace_back(Demand{&pool});
  }

  void add(UnitPool& pool, int64_t count) {
    int64_t& wanted = of(pool).wanted;
    wanted = std::min(wanted + count, int64_t{1} << 62);
  }

  bool met() const {
    return std::ranges::all_of(demands_, [](const Demand& demand) {
      return demand.wanted <= demand.pool->available() + demand.returning;
    });
  }

  // A pool that can never serve the call comes before one that is only short now.
  Shortage shortage() const {
    std::optional<Shortage> first;
    for (const auto& [pool, wanted, returning, kept] : demands_) {
      Shortage shortage{pool, wanted, pool->available() + returning, pool->usage().draining,
                        wanted + kept > pool->capacity};
      if (shortage.never_fits) return shortage;
      if (!first && wanted > shortage.available) first = shortage;
    }
    return *first;
  }

 private:
  std::vector<Demand> demands_;
};

}  // namespace kvpool::core
