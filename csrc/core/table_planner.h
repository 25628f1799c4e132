// Decides what a step's page tables need, and sends only what changed.
//
// Each sequence of the batch has a *home*: a row of a second table that stays on the device and
// keeps its place when the batch's rows shift. Only new pages cross from the host; a row that moved
// is rebuilt from its home.
#pragma once

#include <unordered_map>

#include "core/row_plan.h"
#include "core/unit_pool.h"

namespace kvpool::core {

struct TableLimits {
  int64_t max_seqs, max_len, max_new_tokens;
  bool csr;
};

struct StepRequest {
  std::span<Lease* const> seqs;
  Counts tokens;
  const int64_t* starts = nullptr;  // null: each sequence's last tokens, unless `device_starts`
  bool device_starts = false;
  int64_t rows = 0;  // with padding
};

struct StepPlan {
  std::vector<RowPlan> rows;
  std::vector<Unit> pages;  // the rows' changes, one after another
  int64_t tokens = 0, indices = 0, max_length = 0, max_new = 0;
};

class TablePlanner {
 public:
  TablePlanner(UnitPool& pool, TableLimits limits);

  // The caller must carry the plan out, or else call `forget`.
  const StepPlan& plan(const StepRequest& step, Site site);
  // Assumes nothing more about what the device's tables hold.
  void forget();

  UnitPool& pool;
  const TableLimits limits;
  const int32_t width;  // pages in a row

 private:
  struct Home {
    uint64_t serial = 0, cuts = 0, used_at = 0, written_at = 0;
    int32_t pages = 0, first = 0;
    int64_t committed = 0;
  };
  struct Row {
    uint64_t step = 0;  // that last wrote it
    int32_t home = -1, pages = 0;
  };

  void measure(const StepRequest& step, Site site);
  void find_homes(std::span<Lease* const> seqs);
  void send_changes(const Lease& seq, RowPlan& plan, Row& row);

  StepPlan plan_;
  std::vector<Home> homes_;
  std::vector<Row> rows_;
  std::unordered_map<uint64_t, int32_t> home_of_;
  uint64_t step_ = 0;
  size_t hand_ = 0;  // where the search for a home to reuse goes on
};

}  // namespace kvpool::core
