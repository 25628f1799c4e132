#pragma once

#include <memory>
#include <vector>

#include "core/owner.h"

namespace kvpool::core {

class Pool;
class UnitPool;
struct Hold;

// What spent a token.
enum class Fate : uint8_t { live, released, retired, moved, saved, restored, cached };

// A backup's contents: one part for each lease that it replaced.
struct Saved {
  struct Part {
    UnitPool* pool;
    int64_t tokens, committed, first, units;
    uint64_t epoch;
    std::vector<Extent> extents;
  };
  std::vector<Part> parts;
};

// A token and the units behind it. Units that wait for pins are kept in a record of this type too,
// a *drain*, which no owner lists.
struct Lease {
  uint32_t refs = 0;
  Kind kind = Kind::kv;
  Fate fate = Fate::live;
  Pool* pool = nullptr;
  int64_t tokens = 0;  // for a backup its bytes, and in a shadow pool its holds
  int64_t committed = 0;
  std::vector<Unit> units;
  int64_t first = 0;   // units before this one fell behind the window, and read as 0
  int64_t shared = 0;  // units from `first` up to this one are counted by the pool's Sharing
  Hold* holds = nullptr;
  uint64_t mark = 0;    // the last batch that named it, to find repeats
  uint64_t serial = 0;  // its place among all of the ledger's leases
  uint64_t cuts = 0;    // how often truncation took pages off its end
  Lease *prev = nullptr, *next = nullptr;

  Ref<Owner> owner;
  uint64_t epoch = 0;  // of the prefix cache, when the tokens began
  int64_t waits = 0;   // a drain's pins
  int64_t since = 0;
  Site acquired{}, spent{};
  int64_t amount_spent = 0;
  std::unique_ptr<Saved> saved;
  void* handle = nullptr;  // the front end's object for this record, while there is one

  bool live() const { return fate == Fate::live; }
  bool numbered() const { return kind < Kind::backup; }  // whether `units` is in use
  int64_t size() const { return int64_t(units.size()); }
  Units range(int64_t from, int64_t to) const { return {units.data() + from, size_t(to - from)}; }
  Units held() const { return range(first, size()); }
  // In the pool's units; for a spent token, what it had.
  int64_t amount() const { return !live() ? amount_spent : numbered() ? size() - first : tokens; }
};

void dispose(Lease* lease);

}  // namespace kvpool::core
