#pragma once

#include "kernels/plane.h"

namespace kvpool::kernels {

// A range of one unit's tokens in every plane, or with `raw` a range of bytes.
struct Reading {
  enum class Read : uint8_t { nothing, checksum, differences, blanks, lone_blanks };

  std::byte* raw;
  int32_t unit, from, to;
  Read read;
  uint8_t expected;  // the byte that `differences` and `blanks` look for
  bool overwrite;    // afterwards, with `value`
  uint8_t value;
};

// Strict mode's kernel: checksums, poison and scrubbing. No probe overlaps another that writes.
//
// A checksum is a sum over words, each mixed with its place in the unit. So threads can add in any
// order, and the sum of a page is the sum of the ranges that were committed one after another.
struct Inspect {
  static constexpr int32_t kTeam = 32;

  const Plane* planes;  // null for raw probes
  int32_t plane_count;
  const Reading* probes;
  int64_t probe_count;
  int64_t slices;     // items for each probe and plane
  uint64_t* results;  // one for each probe, starting as 0
  int64_t total_bytes;

  KVPOOL_BODY int64_t items() const { return probe_count * plane_count * slices; }
  int64_t bytes() const { return total_bytes; }

  template <class Team>
  KVPOOL_BODY void run(int64_t item, const Team& team) const {
    int64_t slice = item % slices, index = item / slices / plane_count;
    const Reading probe = probes[index];
    int64_t count = probe.to - probe.from;
    uint64_t result = 0;
    if (!planes) {
      bool wide = (uintptr_t(probe.raw) | uintptr_t(count)) % 8 == 0;
      result = scan(probe, probe.raw, count, 0, wide, slice, team);
    } else {
      const Plane& plane = planes[item / slices % plane_count];
      if (probe.read == Reading::Read::blanks || probe.read == Reading::Read::lone_blanks)
        return find_blank(probe, plane, results + index, slice, team);
      // The same for every range of a plane, or their sums would not add up.
      bool wide =
          (uintptr_t(plane.base) | uintptr_t(plane.unit_stride | plane.head_bytes)) % 8 == 0;
      bool by_head = plane.heads > 1 && plane.token_stride == plane.head_bytes;
      int64_t token_bytes = by_head ? plane.head_bytes : plane.heads * plane.head_bytes;
      for (int64_t head = 0; head < (by_head ? plane.heads : 1); ++head) {
        int64_t offset = head * plane.head_stride + probe.from * token_bytes;
        result += scan(probe, plane.unit(probe.unit) + offset, count * token_bytes,
                       plane.packed + offset, wide, slice, team);
      }
    }
    if (result) team.add(results + index, result);
  }

 private:
  // The result is 0, or the complement of `token << 32 | layer` for the first token that is
  // nothing but the expected byte in some plane; for `lone_blanks`, but not in that plane's twin.
  template <class Team>
  KVPOOL_BODY void find_blank(const Reading& probe, const Plane& plane, uint64_t* result,
                              int64_t slice, const Team& team) const {
    if (plane.is_narrow) return;
    for (int64_t token = probe.from + slice * team.size + team.rank; token < probe.to;
         token += slices * team.size) {
      if (!is_blank(probe, plane, token)) continue;
      if (probe.read == Reading::Read::lone_blanks && is_blank(probe, planes[plane.twin], token))
        continue;
      return team.raise(result, ~uint64_t(token << 32 | plane.layer));
    }
  }

  // A token that was written differs in its first bytes.
  KVPOOL_BODY static bool is_blank(const Reading& probe, const Plane& plane, int64_t token) {
    const std::byte* row = plane.unit(probe.unit) + token * plane.token_stride;
    for (int64_t head = 0; head < plane.heads; ++head) {
      for (int64_t i = 0; i < plane.head_bytes; ++i) {
        if (uint8_t(row[head * plane.head_stride + i]) != probe.expected) return false;
      }
    }
    return true;
  }

  template <class Team>
  KVPOOL_BODY uint64_t scan(const Reading& probe, std::byte* start, int64_t bytes, int64_t place,
                            bool wide, int64_t slice, const Team& team) const {
    return wide ? scan_words(probe, reinterpret_cast<uint64_t*>(start), bytes / 8, place, slice,
                             team)
                : scan_words(probe, reinterpret_cast<uint8_t*>(start), bytes, place, slice, team);
  }

  template <class Word, class Team>
  KVPOOL_BODY uint64_t scan_words(const Reading& probe, Word* words, int64_t count, int64_t place,
                                  int64_t slice, const Team& team) const {
    constexpr uint64_t kEveryByte = 0x0101010101010101;
    int64_t from = count * slice / slices + team.rank, to = count * (slice + 1) / slices;
    Word expected = Word(probe.expected * kEveryByte), value = Word(probe.value * kEveryByte);
    uint64_t result = 0, seen = 0;
    if (probe.read == Reading::Read::checksum) {
      for (int64_t i = from; i < to; i += team.size) {
        uint64_t key = uint64_t(place + i * int64_t(sizeof(Word)) + 1) * 0x9E3779B97F4A7C15;
        uint64_t mixed = (words[i] ^ key) * 0xD6E8FEB86659FD93;
        // Without the second factor, flipped sign bits in two words would cancel half the time.
        result += (mixed ^ mixed >> 32) * (key | 1);
      }
    } else if (probe.read == Reading::Read::differences) {
      for (int64_t i = from; i < to; i += team.size) seen |= words[i] ^ expected;
      result = seen != 0;
      if (!seen && value == expected) return 0;
    }
    if (probe.overwrite) {
      for (int64_t i = from; i < to; i += team.size) words[i] = value;
    }
    return result;
  }
};

}  // namespace kvpool::kernels
