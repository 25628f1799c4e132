// The vocabulary of the books.
#pragma once

#include <time.h>

#include <algorithm>
#include <cstdint>
#include <span>

namespace kvpool::core {

using Unit = int32_t;  // A page or a slot. Unit 0 is padding and is never handed out.
using Units = std::span<const Unit>;

// One memmove. GCC 12 makes a loop of std::ranges::copy here, which takes twice as long.
inline void copy_ids(Units from, Unit* to) { std::copy(from.begin(), from.end(), to); }

// Where a call came from. The front end makes it and resolves it; the books only keep it.
enum class Site : uint64_t { unknown = 0 };

inline constexpr int64_t kMaxUnits = int64_t{1} << 28;
inline constexpr int64_t kMaxPageSize = int64_t{1} << 20;
inline constexpr int64_t kMaxCount = int64_t{1} << 48;  // of tokens or bytes: sums cannot overflow

enum class Kind : uint8_t { kv, state, slot, backup, shadow, blocks };

struct Usage {
  int64_t capacity, held, draining, cached, free;
  bool operator==(const Usage&) const = default;
};

[[noreturn, gnu::cold, gnu::noinline]] void used_asleep();

// Names a copy that runs beside the device's other work. Later ones are larger, and 0 is done.
using Ticket = uint64_t;

// Counts the plans taken of a Blocks. Only whether two are equal matters, so it may wrap.
using StepNumber = uint32_t;

// A run of bytes in a backup store.
struct Extent {
  int64_t offset, bytes;
};

// One count for a whole batch, or one for each member.
struct Counts {
  int64_t all = 0;
  const int64_t* each = nullptr;
  int64_t operator[](size_t i) const { return each ? each[i] : all; }

  // Calls `visit` with something to index, so that a hot loop is compiled for each case.
  auto visit(auto visit) const {
    struct One {
      int64_t operator[](size_t) const { return 1; }
    };
    struct Same {
      int64_t count;
      int64_t operator[](size_t) const { return count; }
    };
    return each ? visit(each) : all == 1 ? visit(One{}) : visit(Same{all});
  }
};

// Nanoseconds, for reports and warnings alone: no decision of the books reads a clock.
inline int64_t now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace kvpool::core
