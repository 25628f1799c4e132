#pragma once

#include "core/pools/free_list.h"
#include "core/pools/pool.h"
#include "core/pools/sharing.h"

namespace kvpool::core {

// Units numbered from 1: which are free, which have several holders, and which await eviction.
struct Numbers {
  Numbers(Stock& stock, bool reuse_last) : free(stock.free, reuse_last), sharing(stock, idle) {}
  Numbers(const Numbers&) = delete;

  FreeList free;
  IdleRuns idle;
  Sharing sharing;
};

// One range of numbers for several pools, as an engine keeps every kind of page and state in one
// set of blocks. Nothing is leased from it: a lease is of one of the UnitPools that draw on it.
class Blocks final : public Pool {
 public:
  Blocks(const PoolContext& context, std::string name, int64_t count)
      : Pool(context, std::move(name), Kind::blocks, "block", within("count", count, 1, kMaxUnits)),
        numbers(stock, context.reuse_last) {}

  std::vector<Standing> standings() const override;

  Numbers numbers;
};

}  // namespace kvpool::core
