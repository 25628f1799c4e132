// A step, as the table kernel reads it.
#pragma once

#include <cstdint>

namespace kvpool::core {

enum class TableFormat : int32_t { block_table, rows, csr, tokens };

// One row. Most only decode a token, and need no more than this.
struct RowPlan {
  static constexpr int32_t kSamePage = -1, kNewPage = -2;

  int32_t home;                  // 0 for a padding row
  int32_t query_offset;          // into the locations
  int32_t length, column, page;  // of a row that decodes, with the page that it ends in
  int32_t detail;                // one of the above, or else its place among the details
};

// Any other row. Ranges count pages from the row's start.
struct RowDetail {
  int32_t row;
  int32_t start, count;          // the tokens written
  int32_t committed, tokens;     // the bounds of a start that only the device knows
  int32_t index_offset;          // into the CSR indices
  int32_t first, pages;          // the pages that the sequence has
  int32_t sent, sent_offset;     // pages from `sent` on come with the plan, from `sent_offset`
  int32_t clear_from;            // pages from here to `first` have just left the window
  int32_t write_from, write_to;  // the entries of the table that change
};

}  // namespace kvpool::core
