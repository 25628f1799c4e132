#pragma once

#include "kernels/plane.h"

namespace kvpool::kernels {

// A caller's tensor, `[tokens, heads, dim]`, with strides in bytes.
struct Rows {
  std::byte* base;
  int64_t token_stride, head_stride;
};

// Scatters tokens to their locations in a pool, or gathers them. An item is a token in one plane.
struct CopyTokens {
  static constexpr int32_t kTeam = 32;

  bool scatter;
  const Plane* planes;
  int32_t plane_count;
  // Either a tensor for each of one layer's planes, or with `packed` one `[tokens, bytes]` buffer
  // whose rows hold every plane end to end.
  bool packed;
  Rows rows[2];
  const int64_t* locations;
  const int64_t* origins;  // if given, where the tokens came from: these must be in range too
  int64_t tokens, token_bytes, page_size, limit;
  volatile uint32_t* dropped;  // set when a token is skipped for a location out of range

  KVPOOL_BODY int64_t items() const { return tokens * plane_count; }
  int64_t bytes() const { return tokens * token_bytes; }

  template <class Team>
  KVPOOL_BODY void run(int64_t item, const Team& team) const {
    int64_t token = item / plane_count, p = item % plane_count;
    int64_t location = locations[token];
    if (!in_range(location) || (origins && !in_range(origins[token]))) {
      if (team.rank == 0) *dropped = 1;
      return;
    }
    const Plane& plane = planes[p];
    std::byte* inside =
        plane.unit(location / page_size) + location % page_size * plane.token_stride;
    Rows outside = packed || p == 0 ? rows[0] : rows[1];
    outside.base += token * outside.token_stride;
    if (packed) {
      outside.base += plane.packed / page_size;
      outside.head_stride = plane.head_bytes;
    }
    bool dense = plane.head_stride == plane.head_bytes && outside.head_stride == plane.head_bytes;
    int64_t pieces = dense ? 1 : plane.heads;
    int64_t bytes = dense ? plane.heads * plane.head_bytes : plane.head_bytes;
    for (int64_t head = 0; head < pieces; ++head) {
      std::byte* pool = inside + head * plane.head_stride;
      std::byte* caller = outside.base + head * outside.head_stride;
      team.copy(scatter ? pool : caller, scatter ? caller : pool, bytes);
    }
  }

  KVPOOL_BODY bool in_range(int64_t location) const { return location >= 0 && location < limit; }
};

}  // namespace kvpool::kernels
