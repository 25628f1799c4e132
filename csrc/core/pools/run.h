#pragma once

#include <vector>

#include "core/base/list.h"
#include "core/base/types.h"
#include "core/pools/eviction_order.h"

namespace kvpool::core {

struct CacheEntry;

// How a run came into the cache.
struct Arrival {
  StepNumber before_pass = 0;  // the step whose pass may still have had to write it
  bool promised = false;       // and its insert said that it had to

  // With that of pages that came no earlier.
  void join(Arrival later) {
    promised = later.promised || (promised && before_pass == later.before_pass);
    before_pass = later.before_pass;
  }
};

// Neighbouring pages of a sequence that have the same holders, and so are counted once. Whoever
// shares pages has whole runs, so a hit or a release costs the runs and not the pages.
struct Run {
  int64_t start = 0, length = 0;  // its place in the sequence, in the pool's units
  uint32_t holders = 0, drains = 0;
  CacheEntry* entry = nullptr;  // if it is cached
  Ticket copy = 0;              // the last that reads it for the host tier

  std::vector<Unit> buffer;  // its units are the last `length`
  Arrival arrival = {};
  // Up to here, what the host tier has for these tokens are these very bytes, and not those of
  // another time that they were computed.
  int64_t mirrored_to = 0;
  Run *before = nullptr, *after = nullptr;  // in its entry
  Run *prev = nullptr, *next = nullptr;     // in the order of eviction, while it is idle
  Stamp stamp = {};

  int64_t end() const { return start + length; }
  Units units() const { return Units(buffer).last(length); }
  bool unused() const { return !holders && !drains; }
  void mirrored(int64_t from, int64_t to) {
    if (from <= std::max(start, mirrored_to))
      mirrored_to = std::max(mirrored_to, std::min(to, end()));
  }
};

// What a hit of some length needs of a pool.
enum class Reach : uint8_t { all, window, checkpoint };

struct DeviceNode;

// What one node of the prefix cache keeps in one pool: runs in order, perhaps with gaps.
struct CacheEntry {
  DeviceNode* node = nullptr;
  CacheEntry* above = nullptr;  // the same pool's in the node's parent
  size_t column = 0;            // the pool's place in the cache
  Reach reach = Reach::all;
  int64_t tokens = 0;  // that a hit gains from each unit, in the one pool that counts them
  List<Run, &Run::before, &Run::after> runs;

  // The last run in this entry or above it.
  Run* last() const {
    const CacheEntry* entry = this;
    while (entry->runs.empty() && entry->above) entry = entry->above;
    return entry->runs.back();
  }
};

// The run before this one on the way from the root.
inline Run* earlier(const Run& run) {
  return run.before ? run.before : run.entry->above ? run.entry->above->last() : nullptr;
}

}  // namespace kvpool::core
