#pragma once

#include "core/tables/row_plan.h"
#include "kernels/team.h"

namespace kvpool::kernels {

// Buffers on the device, at fixed addresses. Those that the format lacks are null.
struct TableBuffers {
  int32_t* homes;
  int64_t* locations;
  int32_t *lengths, *query_offsets;
  int32_t *block_table, *rows;
  int32_t *indptr, *indices, *last_page_len;
};

// Carries out a step's plan. An item is a row.
struct FillTables {
  static constexpr int32_t kTeam = 128;

  TableBuffers out;
  core::TableFormat format;
  const core::RowPlan* plans;
  const core::RowDetail* details;
  const int32_t* sent;    // the pages that came with the plan
  const int64_t* starts;  // if given, in place of the details' starts
  int32_t rows, width, page_size;

  // A detail, and where its sequence's pages are.
  struct Row : core::RowDetail {
    int32_t* home;
  };

  KVPOOL_BODY int64_t items() const { return rows; }
  int64_t bytes() const { return 0; }  // too little to share among threads

  template <class Team>
  KVPOOL_BODY void run(int64_t item, const Team& team) const {
    if (team.rank == 0) out.rows ? run_brief<true>(item) : run_brief<false>(item);
    if (plans[item].detail >= 0) run_detail(item, team);
  }

  // All that a row needs if it only decodes. Returns whether it does.
  template <bool by_home>
  KVPOOL_BODY bool run_brief(int64_t item) const {
    const core::RowPlan plan = plans[item];
    if (by_home) out.rows[item] = plan.home;
    if (plan.detail == core::RowPlan::kNewPage) {
      int32_t* row =
          by_home ? out.homes + int64_t(plan.home) * width : out.block_table + item * width;
      row[plan.column] = plan.page;
    } else if (plan.detail >= 0) {
      return false;
    }
    out.locations[plan.query_offset] =
        int64_t(plan.page - plan.column) * page_size + plan.length - 1;
    out.lengths[item] = plan.length;
    out.query_offsets[item + 1] = plan.query_offset + 1;
    return true;
  }

  template <class Team>
  KVPOOL_BODY void run_detail(int64_t item, const Team& team) const {
    const core::RowPlan plan = plans[item];
    const Row row{details[plan.detail], out.homes + int64_t(plan.home) * width};
    int64_t start = row.start;
    // Clamped so that no start, however wild, overflows.
    if (starts && plan.home)
      start = larger<int64_t>(smaller<int64_t>(starts[item], row.tokens), -row.count);
    int32_t length = plan.home ? int32_t(smaller<int64_t>(start + row.count, row.tokens)) : 1;

    for (int32_t i = team.rank; i < row.count; i += team.size) {
      int64_t at = start + i;
      out.locations[plan.query_offset + i] =
          at >= row.committed && at < row.tokens ? location(row, uint32_t(at)) : 0;
    }
    if (team.rank == 0) {
      out.lengths[item] = length;
      out.query_offsets[item + 1] = plan.query_offset + row.count;
    }
    if (!out.rows && row.sent < row.pages) write(row, row.home, row.sent, row.pages, team);
    if (!out.indices) {
      int32_t* table = out.rows ? row.home : out.block_table + item * width;
      if (row.clear_from < row.first)
        write(row, table, row.clear_from, smaller(row.first, row.write_from), team);
      if (row.write_from < row.write_to) write(row, table, row.write_from, row.write_to, team);
      return;
    }
    int32_t *indices = out.indices + row.index_offset, count = length, last = 1;
    if (format == core::TableFormat::csr || page_size == 1) {
      count = (length - 1) / page_size + 1;
      last = length - (count - 1) * page_size;
      write(row, indices, 0, count, team);
    } else {
      write_locations(row, indices, length, team);
    }
    if (team.rank == 0) {
      out.indptr[item + 1] = row.index_offset + count;
      out.last_page_len[item] = last;
    }
  }

  KVPOOL_BODY int32_t page(const Row& row, int32_t i) const {
    return i >= row.sent ? sent[row.sent_offset + i - row.sent] : row.home[i];
  }

  KVPOOL_BODY int64_t location(const Row& row, uint32_t token) const {
    return int64_t(page(row, int32_t(token / page_size))) * page_size + token % page_size;
  }

  template <class Team>
  KVPOOL_BODY void write_locations(const Row& row, int32_t* entries, int32_t length,
                                   const Team& team) const {
    for (int32_t i = team.rank; i <= (length - 1) / page_size; i += team.size) {
      int32_t base = i >= row.first && i < row.pages ? page(row, i) * page_size : 0;
      int32_t *to = entries + i * page_size, count = smaller(page_size, length - i * page_size);
      for (int32_t offset = 0; offset < count; ++offset) to[offset] = base + offset;
    }
  }

  // Entries `from` to `to` of a row: 0 behind the window, pages from home, pages sent, then 0.
  template <class Team>
  KVPOOL_BODY void write(const Row& row, int32_t* entries, int32_t from, int32_t to,
                         const Team& team) const {
    int32_t stop = smaller(to, row.first);
    if (from < stop) team.fill(entries + from, 0, 4 * int64_t(stop - from)), from = stop;
    stop = smaller(to, smaller(row.sent, row.pages));
    if (from < stop)
      team.copy(entries + from, row.home + from, 4 * int64_t(stop - from)), from = stop;
    stop = smaller(to, row.pages);
    for (int32_t i = from + team.rank; i < stop; i += team.size) entries[i] = page(row, i);
    from = larger(from, stop);
    if (from < to) team.fill(entries + from, 0, 4 * int64_t(to - from));
  }
};

}  // namespace kvpool::kernels
