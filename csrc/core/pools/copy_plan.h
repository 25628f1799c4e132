// Work on memory that is in other processes, written down for them to carry out.
#pragma once

#include <vector>

#include "core/pools/memory.h"

namespace kvpool::core {

// Steps, in order. It is flat, so that sending it costs one copy.
class CopyPlan {
 public:
  enum class Op : int32_t {
    zero,
    copy,        // from the block `other`
    save,        // to the host's blocks from `other` on, which are numbered from 0
    save_aside,  // the same, but nothing after it waits for it unless told to
    load,
    wait,  // for all copies aside but the latest `other`
  };
  struct Step {
    Op op;
    int32_t other;
    Units blocks;
  };

  CopyPlan() = default;
  // From another plan's `number` and `words()`. Refuses what no plan could have had.
  CopyPlan(uint64_t number, std::vector<int32_t> words);

  bool empty() const { return words_.empty(); }
  std::span<const int32_t> words() const { return words_; }
  void add(Step step);
  void each_step(auto visit) const {
    for (const int32_t *at = words_.data(), *end = at + words_.size(); at < end; at += 3 + at[2])
      visit(Step{Op(at[0]), at[1], {at + 3, size_t(at[2])}});
  }

  uint64_t number = 0;  // how many came before it that were not empty

 private:
  std::vector<int32_t> words_;  // for each step: its op, `other`, a count, and so many blocks
};

// The memory of a Blocks' pools. A block counts as one byte, so extents are host blocks.
class Planner final : public Memory {
 public:
  // `leases` is the ledger's count of those that it has issued.
  explicit Planner(const uint64_t& leases) : leases_(leases) {}

  void zero(Unit unit) override { add({Op::zero, 0, {&unit, 1}}); }
  void copy(Unit to, Unit from) override { add({Op::copy, from, {&to, 1}}); }
  void save(Units units, Store&, std::span<const Extent> to) override { add(Op::save, units, to); }
  void load(Units units, Store&, std::span<const Extent> from) override {
    add(Op::load, units, from);
  }
  Ticket save_aside(Units units, Store&, std::span<const Extent> extents) override;
  void await(Ticket ticket, Store*) noexcept override;

  // Takes back the work for leases that the ledger has taken back.
  void withdraw();
  CopyPlan take();
  const CopyPlan& pending() const { return plan_; }

 private:
  using Op = CopyPlan::Op;

  void add(CopyPlan::Step step);
  void add(Op op, Units units, std::span<const Extent> extents);

  const uint64_t& leases_;
  CopyPlan plan_;
  std::vector<uint64_t> leases_at_;  // for each step
  Ticket ticket_ = 0, awaited_ = 0;
};

}  // namespace kvpool::core
