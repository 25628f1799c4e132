#pragma once

#include "core/pools/copy_plan.h"
#include "runtime/tensors.h"
#include "strict/round_trips.h"

namespace kvpool::runtime {

// One worker's blocks and its share of the host's, with no books: it does what the plans say.
class Copier {
 public:
  using Damage = std::vector<strict::RoundTrips::Damage>;

  // Each plane has `count` blocks after the padding.
  Copier(Tensors tensors, int64_t count, int64_t host_blocks, bool is_strict);

  // Both return the damage that strict mode has found since it last did.
  Damage run(const core::CopyPlan& plan);
  Damage synchronize();
  // Blocks until no copy is left that touches a block which the books have given up. That is all
  // but the copies aside whose blocks are still cached.
  void wait_for_reuse() const;

  const backends::HostMemory& host() const { return host_; }

 private:
  void require_runnable(const core::CopyPlan& plan) const;
  void run(core::CopyPlan::Step step);

  const int64_t count_, host_blocks_, block_bytes_;
  const std::shared_ptr<backends::Queue> queue_;
  backends::HostMemory host_;
  backends::PoolMemory memory_;  // after the host's, so that it waits before that is unmapped
  std::unique_ptr<strict::RoundTrips> strict_;
  uint64_t next_ = 0;  // plan
  core::Ticket ticket_ = 0, awaited_ = 0;
  backends::Mark in_order_;  // behind the last copy that did not run aside
  bool has_failed_ = false;
};

}  // namespace kvpool::runtime
