#pragma once

#include "kernels/plane.h"

namespace kvpool::kernels {

// Whole units in all planes: to and from a packed buffer, from another unit, or filled with a byte.
//
// The units' bytes are taken as one stream, unit after unit and plane after plane, of which a
// launch does the range from `begin` to `end`. An item is a tile of that range, so the work is even
// whether a plane's share of a unit is 64 bytes or 64 megabytes.
struct CopyUnits {
  static constexpr int32_t kTeam = 128;
  static constexpr int32_t kAhead = 2;  // planes: no hardware can guess the jump to the next
  enum class Op : int32_t { pack, unpack, clone, fill };

  Op op;
  const Plane* planes;
  int32_t plane_count;
  int64_t unit_bytes;
  const int32_t* units;  // or null, for those from `unit` on
  int32_t unit;
  int64_t begin, end, tile;
  std::byte* packed;    // where the stream's byte `begin` lies
  int32_t source;       // of a clone
  uint8_t value;        // of a fill
  int32_t most_blocks;  // of threads, or 0 for as many as the device likes

  KVPOOL_BODY int64_t items() const { return (end - begin + tile - 1) / tile; }
  int64_t bytes() const { return end - begin; }

  template <class Team>
  KVPOOL_BODY void run(int64_t item, const Team& team) const {
    int64_t at = begin + item * tile, stop = smaller(at + tile, end);
    int64_t index = at / unit_bytes, offset = at % unit_bytes;
    int32_t p = plane_at(offset);
    offset -= planes[p].packed;
    while (at < stop) {
      const Plane& plane = planes[p];
      int64_t bytes = smaller(plane.unit_bytes - offset, stop - at);
      int64_t which = units ? units[index] : unit + index;
      std::byte* piece = plane.unit(which) + offset;
      if (op == Op::pack && p + kAhead < plane_count) {
        const Plane& coming = planes[p + kAhead];
        team.prefetch(coming.unit(which), coming.unit_bytes);
      }
      switch (op) {
        case Op::pack:
          team.copy(packed + (at - begin), piece, bytes);
          break;
        case Op::unpack:
          team.copy(piece, packed + (at - begin), bytes);
          break;
        case Op::clone:
          team.copy(piece, plane.unit(source) + offset, bytes);
          break;
        case Op::fill:
          team.fill(piece, value, bytes);
      }
      at += bytes;
      offset = 0;
      if (++p == plane_count) p = 0, ++index;
    }
  }

  KVPOOL_BODY int32_t plane_at(int64_t offset) const {
    int32_t low = 0, high = plane_count - 1;
    while (low < high) {
      int32_t middle = (low + high + 1) / 2;
      if (planes[middle].packed <= offset) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

inline int64_t blocks_for(const CopyUnits& kernel, int64_t most_blocks) {
  return blocks_for<CopyUnits>(kernel, kernel.most_blocks ? kernel.most_blocks : most_blocks);
}

}  // namespace kvpool::kernels
