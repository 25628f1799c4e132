#pragma once

#include <optional>

#include "core/pools/pool.h"

namespace kvpool::core {

// Why an acquiring call was refused.
struct Shortage {
  Pool* pool;
  int64_t wanted, available, draining;
  bool never_fits;
};

// The one way to get units of any pool, in three steps. *Plan*: add up what the call needs, and see
// whether that fits, which changes nothing. *Reclaim*: evict until that much is free. Then *take*,
// which cannot run short.
class Admission {
 public:
  struct Demand {
    Pool* pool;
    int64_t wanted = 0;
    int64_t kept = 0;       // units that its sequences go on holding
    int64_t returning = 0;  // units that the call itself gives up before it reclaims

    int64_t available() const { return pool->stock.available() + returning; }
  };

  void begin() { demands_.clear(); }
  Demand& of(Pool& pool) {
    for (Demand& demand : demands_) {
      if (&demand.pool->stock != &pool.stock) continue;
      if (demand.pool != &pool) demand.pool = pool.stock.pool;  // their Blocks
      return demand;
    }
    return demands_.emplace_back(Demand{&pool});
  }
  void want(Pool& pool, int64_t count) {
    int64_t& wanted = of(pool).wanted;
    wanted = std::min(wanted + count, int64_t{1} << 62);
  }
  bool fits() const {
    return std::ranges::all_of(demands_, [](auto& it) { return it.wanted <= it.available(); });
  }
  [[gnu::noinline]] void reclaim() const {
    for (const Demand& demand : demands_) {
      Stock& stock = demand.pool->stock;
      if (demand.wanted > stock.free)
        stock.evictor->evict(*demand.pool, demand.wanted - stock.free);
    }
  }

  // Both steps, for a call with nothing to do between them.
  bool admit() const { return fits() && (reclaim(), true); }
  bool admit(Pool& pool, int64_t wanted, int64_t kept = 0) {
    return wanted <= pool.stock.free || admit_alone({&pool, wanted, kept});
  }

  // Of a plan that does not fit. A pool that can never serve it comes before one that is short now.
  Shortage shortage() const {
    std::optional<Shortage> first;
    for (const Demand& it : demands_) {
      Shortage shortage{it.pool, it.wanted, it.available(), it.pool->stock.draining,
                        it.wanted + it.kept > it.pool->stock.capacity};
      if (shortage.never_fits) return shortage;
      if (!first && it.wanted > it.available()) first = shortage;
    }
    return *first;
  }

 private:
  [[gnu::noinline]] bool admit_alone(Demand demand) {
    demands_.assign(1, demand);
    return admit();
  }

  std::vector<Demand> demands_;
};

}  // namespace kvpool::core
