#include "backends/page_tables.h"

#include "core/ledger/ledger.h"

namespace kvpool::backends {

PageTables::PageTables(core::UnitPool& pool, core::TableLimits limits, Queue* queue,
                       kernels::TableBuffers buffers, HostBuffers host)
    : planner_(pool, limits),
      queue_(queue),
      buffers_(buffers),
      host_(host),
      wakes_(pool.ledger->wakes()) {
  // Puts the zeroing, which is on the current stream, ahead of a fill on any other.
  if (queue_) Work{*queue_};
}

PageTables::~PageTables() {
  if (queue_) wait_quietly(queue_->mark());
}

const core::StepPlan& PageTables::fill(const core::StepRequest& step, const int64_t* device_starts,
                                       core::Site site) {
  try {
    if (wakes_ != planner_.pool.ledger->wakes()) wake();
    const core::StepPlan& plan = planner_.plan(step, site);
    if (queue_) {
      Work work(*queue_);
      work.launch(kernels::FillTables{
          buffers_, planner_.limits.format, work.stage<core::RowPlan>(plan.rows),
          work.stage<core::RowDetail>(plan.details), work.stage<core::Unit>(plan.pages),
          device_starts, int32_t(plan.rows.size()), planner_.width,
          int32_t(planner_.pool.page_size)});
    }
    if (host_.indptr) write_on_host(plan);
    return plan;
  } catch (...) {
    planner_.forget();
    throw;
  }
}

// The buffers hold anything now, also where no step writes: the first offsets and the padding's
// row.
void PageTables::wake() {
  planner_.forget();
  const std::vector<int32_t> zeros(planner_.width);
  if (queue_) {
    Work work(*queue_);
    work.upload<int32_t>(buffers_.homes, zeros);
    for (int32_t* offsets : {buffers_.query_offsets, buffers_.indptr}) {
      if (offsets) work.upload(offsets, std::span(zeros).first(1));
    }
  }
  wakes_ = planner_.pool.ledger->wakes();
}

void PageTables::write_on_host(const core::StepPlan& plan) const {
  bool by_token = planner_.limits.format == core::TableFormat::tokens;
  int32_t page_size = by_token ? 1 : int32_t(planner_.pool.page_size);
  for (const core::RowDetail& row : plan.details) {
    int32_t last = row.start + row.count - 1;
    host_.indptr[row.row + 1] = row.index_offset + last / page_size + 1;
    host_.last_page_len[row.row] = last % page_size + 1;
    host_.query_offsets[row.row + 1] = plan.rows[row.row].query_offset + row.count;
  }
}

}  // namespace kvpool::backends
