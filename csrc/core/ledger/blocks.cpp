// What a Blocks has beyond numbers: its host store, and the plan of its copies.
#include "core/ledger/ledger.h"
#include "core/pools/store.h"

namespace kvpool::core {

Store& Ledger::add_host_store(Blocks& blocks, std::string name, int64_t count) {
  if (blocks.host) {
    bad_argument(quoted(blocks.name), " already has a host store, ", quoted(blocks.host->name),
                 ", which can hold both a host tier and backups");
  }
  blocks.host = &add<Store>(std::move(name), within("count", count, 0, kMaxUnits), &blocks);
  return *blocks.host;
}

CopyPlan Ledger::take_plan(Blocks& blocks) {
  CopyPlan plan = blocks.planner.take();
  ++blocks.step;
  blocks.resume_copies();
  return plan;
}

void Ledger::promise(Lease& lease) {
  Blocks& blocks = *units_of(lease).blocks;
  lease.promised_in_ = blocks.promised_in = blocks.step;
}

void Ledger::require_computed(const Lease& lease, const char* what) const {
  const UnitPool& pool = units_of(lease);
  if (!pool.blocks || pool.blocks->promised_in != pool.blocks->step) return;
  bool is_early = is_promised(lease);
  pool.each_shared_run(lease.pages(),
                       [&](const Run& run) { is_early |= pool.blocks->is_promised(run); });
  if (!is_early) return;
  bad_argument(what, " would copy the ", describe(lease), " before the pass that computes them: ",
               "they were inserted with before_pass, so take the plan first");
}

// Their bytes were lent out with the device memory before anybody had copied them.
void Ledger::require_plans_taken() const {
  for (auto& pool : pools_) {
    if (pool->kind != Kind::blocks) continue;
    auto& blocks = static_cast<const Blocks&>(*pool);
    if (!blocks.host || blocks.host->stock.free == blocks.host->stock.capacity) continue;
    blocks.planner.pending().each_step([&](CopyPlan::Step step) {
      if (step.op != CopyPlan::Op::save && step.op != CopyPlan::Op::save_aside) return;
      throw std::runtime_error(
          text("copies from ", quoted(blocks.name), " to the host were never taken: the plan must ",
               "be taken and run after sleep(), before the workers lend their memory out"));
    });
  }
}

}  // namespace kvpool::core
