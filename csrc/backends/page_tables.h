#pragma once

#include "backends/queue.h"
#include "core/tables/table_planner.h"

namespace kvpool::backends {

// A planner joined to the buffers that it plans for.
class PageTables {
 public:
  // What FlashInfer's `plan` reads on the host; null unless the format is a CSR one.
  struct HostBuffers {
    int32_t *indptr, *last_page_len, *query_offsets;
  };

  // The buffers start as zeros. Without a queue there are none on a device: steps are only checked.
  PageTables(core::UnitPool& pool, core::TableLimits limits, Queue* queue,
             kernels::TableBuffers buffers, HostBuffers host);
  ~PageTables();

  const core::StepPlan& fill(const core::StepRequest& step, const int64_t* device_starts,
                             core::Site site);

 private:
  void write_on_host(const core::StepPlan& plan) const;

  void wake();

  core::TablePlanner planner_;
  Queue* queue_;
  kernels::TableBuffers buffers_;
  HostBuffers host_;
  uint64_t wakes_;  // the ledger's, as of the last step
};

}  // namespace kvpool::backends
