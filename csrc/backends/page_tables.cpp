#include "backends/page_tables.h"

namespace kvpool::backends {

PageTables::PageTables(core::UnitPool& pool, core::TableLimits limits, Queue* queue,
                       kernels::TableBuffers buffers, HostBuffers host)
    : planner_(pool, limits), queue_(queue), buffers_(buffers), host_(host) {
  // Puts the zeroing, which is on the current stream, ahead of a fill on any other.
  if (queue_) Work{*queue_};
}

PageTables::~PageTables() {
  if (queue_) wait_quietly(queue_->mark());
}

const core::StepPlan& PageTables::fill(const core::StepRequest& step, const int64_t* device_starts,
                                       core::Site site) {
  const core::StepPlan& plan = planner_.plan(step, site);
  int32_t page_size = int32_t(planner_.pool.page_size);
  try {
    if (queue_) {
      Work work(*queue_);
      work.launch(kernels::FillTables{buffers_, work.stage<core::RowPlan>(plan.rows),
                                      work.stage<core::Unit>(plan.pages), device_starts,
                                      int32_t(plan.rows.size()), planner_.width, page_size});
    }
  } catch (...) {
    planner_.forget();
    throw;
  }
  for (size_t i = 0; host_.indptr && i < plan.rows.size(); ++i) {
    const core::RowPlan& row = plan.rows[i];
    int32_t last = row.start + row.count - 1;
    host_.indptr[i + 1] = row.index_offset + last / page_size + 1;
    host_.last_page_len[i] = last % page_size + 1;
  }
  return plan;
}

}  // namespace kvpool::backends
