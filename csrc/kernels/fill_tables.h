#pragma once

#include "core/row_plan.h"
#include "kernels/team.h"

namespace kvpool::kernels {

// Buffers on the device, at fixed addresses. Those of the format not in use are null.
struct TableBuffers {
  int32_t* homes;
  int64_t* locations;
  int32_t *lengths, *query_offsets;
  int32_t* block_table;
  int32_t *indptr, *indices, *last_page_len;
};

// Carries out a step's plan. An item is a row.
struct FillTables {
  static constexpr int32_t kTeam = 128;

  TableBuffers out;
  const core::RowPlan* plans;
  const int32_t* sent;    // the pages that came with the plan
  const int64_t* starts;  // if given, in place of the plans' starts
  int32_t rows, width, page_size;

  KVPOOL_BODY int64_t items() const { return rows; }
  int64_t bytes() const { return 0; }  // too little to share among threads

  template <class Team>
  KVPOOL_BODY void run(int64_t item, const Team& team) const {
    const core::RowPlan row = plans[item];
    bool padding = row.home < 0;
    int64_t start = row.start;
    // Clamped so that no start, however wild, overflows.
    if (starts && !padding)
      start = larger<int64_t>(smaller<int64_t>(starts[item], row.tokens), -row.count);
    int32_t length = padding ? 1 : int32_t(smaller<int64_t>(start + row.count, row.tokens));

    for (int32_t i = team.rank; i < row.count; i += team.size) {
      int64_t position = start + i, location = 0;
      if (position >= row.committed && position < row.tokens) {
        uint32_t at = uint32_t(position), size = uint32_t(page_size);
        location = int64_t(page(row, int32_t(at / size))) * size + at % size;
      }
      out.locations[row.query_offset + i] = location;
    }
    if (team.rank == 0) {
      out.lengths[item] = length;
      out.query_offsets[item + 1] = row.query_offset + row.count;
    }
    if (row.sent < row.pages) write(row, home(row), row.sent, row.pages, team);

    if (out.block_table) {
      int32_t* table = out.block_table + item * width;
      if (row.clear_from < row.first) {
        write(row, table, row.clear_from, smaller(row.first, row.write_from), team);
      }
      if (row.write_from < row.write_to) write(row, table, row.write_from, row.write_to, team);
    } else {
      int32_t pages = (length - 1) / page_size + 1;
      write(row, out.indices + row.index_offset, 0, pages, team);
      if (team.rank == 0) {
        out.indptr[item + 1] = row.index_offset + pages;
        out.last_page_len[item] = length - (pages - 1) * page_size;
      }
    }
  }

  KVPOOL_BODY int32_t* home(const core::RowPlan& row) const {
    return out.homes + int64_t(row.home) * width;
  }

  KVPOOL_BODY int32_t page(const core::RowPlan& row, int32_t i) const {
    return i >= row.sent ? sent[row.sent_offset + i - row.sent] : home(row)[i];
  }

  // Entries `from` to `to` of a row: 0 behind the window, pages from home, pages sent, then 0.
  template <class Team>
  KVPOOL_BODY void write(const core::RowPlan& row, int32_t* entries, int32_t from, int32_t to,
                         const Team& team) const {
    if (from + 1 == to && from >= row.first && from < row.pages) {  // a decode step's one new page
      if (team.rank == 0) entries[from] = page(row, from);
      return;
    }
    write_range(row, entries, from, to, team);
  }

  template <class Team>
  KVPOOL_BODY void write_range(const core::RowPlan& row, int32_t* entries, int32_t from, int32_t to,
                               const Team& team) const {
    int32_t stop = smaller(to, row.first);
    if (from < stop) team.fill(entries + from, 0, 4 * int64_t(stop - from)), from = stop;
    stop = smaller(to, smaller(row.sent, row.pages));
    if (from < stop)
      team.copy(entries + from, home(row) + from, 4 * int64_t(stop - from)), from = stop;
    stop = smaller(to, row.pages);
    for (int32_t i = from + team.rank; i < stop; i += team.size) entries[i] = page(row, i);
    from = larger(from, stop);
    if (from < to) team.fill(entries + from, 0, 4 * int64_t(to - from));
  }
};

}  // namespace kvpool::kernels
