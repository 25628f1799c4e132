#include "runtime/copier.h"

namespace kvpool::runtime {
namespace {

using Op = core::CopyPlan::Op;

int64_t bytes_of_a_block(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const kernels::Plane& plane : tensors.planes) bytes += plane.head_bytes;
  return bytes;
}

}  // namespace

Copier::Copier(Tensors tensors, int64_t count, int64_t host_blocks, bool is_strict)
    : count_(count),
      host_blocks_(host_blocks),
      block_bytes_(bytes_of_a_block(tensors)),
      queue_(tensors.make_queue()),
      host_(host_blocks * block_bytes_),
      memory_(queue_, std::move(tensors.planes), count + 1, 1, std::move(tensors.anchors)),
      strict_(is_strict ? new strict::RoundTrips(memory_, host_blocks) : nullptr) {
  if (!queue_->driver() || !host_blocks) return;
  host_.lock(queue_->driver());
  queue_->aside();  // now, since making it can wait for the device
}

Copier::Damage Copier::run(const core::CopyPlan& plan) {
  require_runnable(plan);
  if (!plan.empty()) {
    memory_.device_planes();  // these two refuse a moved tensor, and a graph that is being captured
    backends::Work{*queue_};
    has_failed_ = true;
    plan.each_step([this](core::CopyPlan::Step step) {
      run(step);
      if (step.op != Op::save_aside && step.op != Op::wait) in_order_ = queue_->mark();
    });
    has_failed_ = false;
    ++next_;
  }
  return strict_ ? strict_->take(/*wait=*/false) : Damage();
}

Copier::Damage Copier::synchronize() {
  if (backends::Mark mark = queue_->mark()) mark->synchronize();
  memory_.synchronize();
  return strict_ ? strict_->take(/*wait=*/true) : Damage();
}

void Copier::wait_for_reuse() const {
  for (const backends::Mark& mark : {in_order_, memory_.mark_of(awaited_)}) {
    if (mark) mark->synchronize();
  }
}

void Copier::require_runnable(const core::CopyPlan& plan) const {
  if (has_failed_) {
    throw std::runtime_error(
        core::text("plan ", next_, " failed halfway, so this worker's blocks are not what the ",
                   "books say: start the scheduler and its workers again"));
  }
  if (plan.number != next_) {
    core::bad_argument(
        "plans must run in order, each once: expected plan ", next_, ", got ", plan.number,
        plan.number < next_ ? ", which is repeated or late" : ", so one was skipped");
  }
  auto require_block = [this](core::Unit block) {
    if (block >= 1 && block <= count_) return;
    core::bad_argument("the plan names block ", block, ", which is out of range: the tensors have ",
                       "blocks 1 to ", count_, " after the padding");
  };
  plan.each_step([&](core::CopyPlan::Step step) {
    std::ranges::for_each(step.blocks, require_block);
    if (step.op == Op::copy) require_block(step.other);
    if (step.op != Op::save && step.op != Op::save_aside && step.op != Op::load) return;
    if (int64_t needed = step.other + std::ssize(step.blocks); needed > host_blocks_) {
      core::bad_argument("the plan is out of range: it needs at least ", needed,
                         " blocks on the host, and host_blocks is ", host_blocks_);
    }
  });
}

void Copier::run(core::CopyPlan::Step step) {
  auto [op, other, blocks] = step;
  const core::Extent on_host[] = {{other * block_bytes_, std::ssize(blocks) * block_bytes_}};
  if (strict_ && (op == Op::save || op == Op::save_aside)) strict_->leaving(blocks, other, next_);
  switch (op) {
    case Op::zero:
      for (core::Unit block : blocks) memory_.zero(block);
      return;
    case Op::copy:
      for (core::Unit block : blocks) memory_.copy(block, other);
      return;
    case Op::save:
      return memory_.save(blocks, host_, on_host);
    case Op::save_aside:
      ticket_ = memory_.save_aside(blocks, host_, on_host);
      return;
    case Op::load:
      memory_.load(blocks, host_, on_host);
      if (strict_) strict_->returned(blocks, other, next_);
      return;
    case Op::wait:
      if (ticket_ > core::Ticket(other)) memory_.await(awaited_ = ticket_ - other, nullptr);
  }
}

}  // namespace kvpool::runtime
