#pragma once

#include <map>
#include <set>

#include "core/pools/memory.h"
#include "core/pools/pool.h"

namespace kvpool::core {

class Blocks;
class Store;
class UnitPool;

// A backup's contents: one part for each lease that it replaced.
struct Saved final : Contents {
  struct Part {
    UnitPool* pool;
    Progress progress;
    KnownIds ids;
    int64_t first, units;
    std::vector<Extent> extents;  // its own, and those that the host tier has lent it
    std::vector<Unit> kept =
        {};  // its first pages, which stayed on the device; `units` are the rest
  };
  Store* store;
  std::vector<Part> parts;
};

inline const Saved& saved_in(const Lease& backup) {
  return static_cast<Saved&>(*backup.contents());
}

// A host tier, as a backup sees it.
class Lender {
 public:
  struct Copy {
    int64_t from, to;  // in a sequence's pages
    std::vector<Extent> extents;
    Ticket ticket;
  };
  virtual ~Lender() = default;
  // Those that it has of a sequence's pages from `from` on, in order.
  virtual std::vector<Copy> copies_of(const Lease& seq, int64_t from) const = 0;
};

// The books of a backup store, in bytes or in the blocks of a Blocks. A backup may lie in several
// extents, so any free bytes serve and the store is never too fragmented for a backup that its free
// count admits.
class Store final : public Pool {
 public:
  Store(const PoolContext& context, std::string name, int64_t capacity, Blocks* blocks = nullptr);

  // They must be free.
  std::vector<Extent> take(int64_t bytes);
  // Whether so many bytes would lie in more than a few extents.
  bool would_scatter(int64_t bytes) const;
  // Cached bytes count as held while a backup refers to them, and outlast their eviction.
  int64_t not_lent(std::span<const Extent> extents);
  void lend(std::span<const Extent> extents);
  // Bytes come back from a backup, or from the host tier.
  void give(std::span<const Extent> extents);
  void uncache(std::span<const Extent> extents);
  void take_back(Contents& contents, Parting) override;
  Facts facts() const override { return {1, !blocks, saves, bytes_in, bytes_out}; }

  int64_t saves = 0, bytes_in = 0, bytes_out = 0;  // ever
  StoreMemory* memory = nullptr;
  Blocks* const blocks;
  const Lender* lender = nullptr;

 private:
  friend class Auditor;

  struct Loan {
    int64_t bytes;
    uint32_t backups = 1;
    bool is_cached = true;
  };

  void each_part(Extent extent, auto visit);
  void join(Extent extent);
  void add_gap(int64_t offset, int64_t length);
  void remove_gap(int64_t offset, int64_t length);

  std::map<int64_t, int64_t> free_;                  // offset to length; no two touch
  std::set<std::pair<int64_t, int64_t>> by_length_;  // the same gaps: length, offset
  std::map<int64_t, Loan> loans_;                    // by offset
};

}  // namespace kvpool::core
