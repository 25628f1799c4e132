#include "core/pools/copy_plan.h"

#include <utility>

#include "core/base/text.h"

namespace kvpool::core {

CopyPlan::CopyPlan(uint64_t number, std::vector<int32_t> words)
    : number(number), words_(std::move(words)) {
  for (std::span<const int32_t> left = words_; !left.empty(); left = left.subspan(3 + left[2])) {
    if (left.size() < 3 || uint32_t(left[0]) > uint32_t(Op::wait) || left[1] < 0 ||
        uint32_t(left[2]) > left.size() - 3)
      bad_argument("this is no copy plan, or only part of one");
  }
}

void CopyPlan::add(Step step) {
  if (size_t size = words_.size() + 3 + step.blocks.size(); size > words_.capacity())
    words_.reserve(2 * size);
  words_.insert(words_.end(), {int32_t(step.op), step.other, int32_t(step.blocks.size())});
  words_.insert(words_.end(), step.blocks.begin(), step.blocks.end());
}

Ticket Planner::save_aside(Units units, Store&, std::span<const Extent> extents) {
  add(Op::save_aside, units, extents);
  return ticket_;
}

// They run in order, so to wait for one is to wait for all before it.
void Planner::await(Ticket ticket, Store*) noexcept {
  if (ticket <= awaited_) return;
  add({Op::wait, int32_t(std::min<Ticket>(ticket_ - ticket, INT32_MAX)), {}});
  awaited_ = ticket;
}

// Evictions are not taken back, so neither is the wait before their blocks are used again.
void Planner::withdraw() {
  CopyPlan kept;
  kept.number = plan_.number;
  size_t from = 0, to = 0;
  plan_.each_step([&](CopyPlan::Step step) {
    uint64_t leases = leases_at_[from++];
    if (leases > leases_ && step.op != Op::wait && step.op != Op::save_aside) return;
    kept.add(step);
    leases_at_[to++] = leases;
  });
  leases_at_.resize(to);
  plan_ = std::move(kept);
}

CopyPlan Planner::take() {
  CopyPlan taken = std::exchange(plan_, {});
  plan_.number = taken.number + !taken.empty();
  leases_at_.clear();
  return taken;
}

void Planner::add(CopyPlan::Step step) {
  if (leases_at_.size() == leases_at_.capacity()) leases_at_.reserve(2 * leases_at_.size() + 16);
  plan_.add(step);
  leases_at_.push_back(leases_);
}

void Planner::add(Op op, Units units, std::span<const Extent> extents) {
  for (auto [first, count] : extents) {
    add({op, int32_t(first), units.first(count)});
    ticket_ += op == Op::save_aside;
    units = units.subspan(count);
  }
}

}  // namespace kvpool::core
