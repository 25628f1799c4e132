// From the books' flat plan to the public one.
#include "api/state.h"

namespace kvpool {
using namespace detail;

namespace {

CopyPlan::Op op_of(core::CopyPlan::Op op) {
  using Op = CopyPlan::Op;
  using enum core::CopyPlan::Op;
  static_assert(int(Op::zero) == int(zero) && int(Op::copy) == int(copy) &&
                int(Op::save) == int(save) && int(Op::save_aside) == int(save_aside) &&
                int(Op::load) == int(load) && int(Op::wait) == int(wait));
  return Op(op);
}

}  // namespace

CopyPlan Blocks::take_plan() const {
  BlocksState& self = state_of(*this, "blocks");
  return self.ledger->locked([&] {
    // Copied before it is taken, so that running out of memory loses no step.
    const core::CopyPlan& pending = self.record->planner.pending();
    CopyPlan plan{pending.number, {}};
    pending.each_step([&](core::CopyPlan::Step step) {
      plan.steps.push_back({op_of(step.op), step.other, {step.blocks.begin(), step.blocks.end()}});
    });
    self.ledger->books.take_plan(*self.record);
    return plan;
  });
}

}  // namespace kvpool
