#pragma once

#include <cstdint>

namespace kvpool::core {

// One row of a step, as the table kernel reads it. Ranges count pages from the row's start.
struct RowPlan {
  int32_t home;                  // -1 for a padding row
  int32_t start, count;          // the tokens written
  int32_t committed, tokens;     // the bounds of a start that only the device knows
  int32_t query_offset;          // into the locations
  int32_t index_offset;          // into the CSR indices
  int32_t first, pages;          // the pages that the sequence has
  int32_t sent, sent_offset;     // pages from `sent` on come with the plan, from `sent_offset`
  int32_t clear_from;            // pages from here to `first` have just left the window
  int32_t write_from, write_to;  // the entries of the block table that change
};

}  // namespace kvpool::core
