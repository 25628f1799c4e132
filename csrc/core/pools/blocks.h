#pragma once

#include <functional>

#include "core/pools/copy_plan.h"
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
        numbers(stock, context.reuse_last),
        planner(context.leases) {}

  std::vector<Standing> standings() const override;

  // Whether the pass that follows the next plan may write a run. Unless that was promised, one that
  // nobody holds is taken to be written, since it could go to another request in that very pass.
  bool awaits_pass(const Run& run) const {
    return run.arrival.before_pass == step && (run.arrival.promised || !run.unused());
  }
  bool is_promised(const Run& run) const {
    return run.arrival.before_pass == step && run.arrival.promised;
  }
  // A plan was taken or units were let go, so copies to the host may no longer have to wait.
  void resume_copies() const {
    if (has_waiting_copies) on_resume();
  }

  Numbers numbers;
  Planner planner;
  Store* host = nullptr;
  StepNumber step = 1;                         // one more for each plan taken
  StepNumber awaited_in = 0, promised_in = 0;  // the latest in which any run arrived so
  bool has_waiting_copies = false;
  // Its cache's: a lease is let go before the pass that was to write it, which then will not.
  std::function<void(const Lease&)> on_broken_promise;
  std::function<void()> on_resume;  // its host tier's
};

}  // namespace kvpool::core
