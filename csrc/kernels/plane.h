#pragma once

#include "kernels/team.h"

namespace kvpool::kernels {

// One tensor of a pool: a layer's keys, say. Each unit is one dense block of it. A state's tensor
// is a plane of one token with one head. Strides and offsets are in bytes.
struct Plane {
  std::byte* base;
  int64_t unit_stride, token_stride, head_stride;
  int64_t heads, head_bytes;
  int64_t layer;       // for reports
  int64_t unit_bytes;  // derived: this plane's share of a unit,
  int64_t packed;      // and where that share starts when a unit's planes lie end to end
  int64_t twin = 0;    // the same tensor of the layer before, round the end: an index, or its own
  bool is_narrow = false;  // a token's few small numbers may by right equal any pattern of bytes

  KVPOOL_BODY std::byte* unit(int64_t unit) const { return base + unit * unit_stride; }
};

}  // namespace kvpool::kernels
