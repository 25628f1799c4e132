// Decides what a step's page tables need, and sends only what changed.
//
// Each sequence has a *home*: a row that stays on the device and keeps its place when the batch's
// rows shift. Only the pages it lacks cross from the host. The homes are themselves the table of
// the "rows" format, and the other formats are built from them.
#pragma once

#include <unordered_map>

#include "core/pools/unit_pool.h"
#include "core/tables/row_plan.h"

namespace kvpool::core {

struct TableLimits {
  int64_t max_seqs, max_len, max_new_tokens;
  TableFormat format;

  bool is_csr() const { return format == TableFormat::csr || format == TableFormat::tokens; }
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
  std::vector<RowDetail> details;
  std::vector<Unit> pages;  // the details' changes, one after another
  int64_t tokens = 0, indices = 0, max_length = 0, max_new = 0;
};

class TablePlanner {
 public:
  TablePlanner(UnitPool& pool, TableLimits limits);

  // If it throws, or the caller does not carry the plan out, the caller must call `forget`.
  const StepPlan& plan(const StepRequest& step, Site site);
  // Assumes nothing more about what the device's tables hold.
  void forget();

  UnitPool& pool;
  const TableLimits limits;
  const int32_t width;  // pages in a row

 private:
  // What the device has of a sequence in its home. A block table's brief rows leave that behind,
  // and it catches up when the row next needs more.
  struct Home {
    Ref<Lease> seq;
    uint64_t cuts = 0;
    int64_t committed = 0;  // no truncation can reach these tokens' pages
    int32_t pages = 0;
    int32_t row = -1;  // of the table, if one is a copy of it
  };
  // What a row of the table shows.
  struct Row {
    const Lease* seq = nullptr;  // null unless its home says that this is its row
    uint64_t cuts = 0;
    int32_t home = 0, first = 0;
    int32_t pages = 0;  // entries from here on are 0
    Unit last = 0;      // here, since the end of a page list is seldom in the cache
  };

  template <bool by_home>
  [[gnu::noinline]] size_t add_brief_rows(std::span<Lease* const> seqs, auto tokens, size_t from);
  bool is_at_home(const Lease& seq) const;
  bool find_home(Lease& seq);
  void add_detail(const StepRequest& step, size_t row);
  void add_padding(size_t row);
  void house_newcomers(std::span<Lease* const> seqs);
  void leave_row(Home& home);
  void send_changes(const Lease* seq, int32_t home, RowDetail& detail);

  StepPlan plan_;
  std::vector<Home> homes_;  // the first is the padding's
  std::vector<Row> rows_;
  std::unordered_map<const Lease*, int32_t> home_of_;
  int32_t hand_ = 0;  // where the search for a home to reuse goes on
};

}  // namespace kvpool::core
