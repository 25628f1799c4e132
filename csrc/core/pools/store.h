#pragma once

#include <map>
#include <set>

#include "core/pools/memory.h"
#include "core/pools/pool.h"

namespace kvpool::core {

class Store;
class UnitPool;

// A backup's contents: one part for each lease that it replaced.
struct Saved final : Contents {
  struct Part {
    UnitPool* pool;
    Progress progress;
    KnownIds ids;
    int64_t first, units;
    std::vector<Extent> extents;
    std::vector<Unit> kept =
        {};  // its first pages, which stayed on the device; `units` are the rest
  };
  Store* store;
  std::vector<Part> parts;
};

inline const Saved& saved_in(const Lease& backup) {
  return static_cast<Saved&>(*backup.contents());
}

// The books of a backup store, in bytes. A backup may lie in several extents, so any free bytes
// serve and the store is never too fragmented for a backup that its free count admits.
class Store final : public Pool {
 public:
  Store(const PoolContext& context, std::string name, int64_t capacity);

  // They must be free.
  std::vector<Extent> take(int64_t bytes);
  // Whether so many bytes would lie in more than a few extents.
  bool would_scatter(int64_t bytes) const;
  void give(std::span<const Extent> extents);
  void take_back(Contents& contents, Parting) override;
  Facts facts() const override { return {1, 1, saves, bytes_in, bytes_out}; }

  int64_t saves = 0, bytes_in = 0, bytes_out = 0;  // ever
  StoreMemory* memory = nullptr;

 private:
  friend class Auditor;

  void join(Extent extent);
  void add_gap(int64_t offset, int64_t length);
  void remove_gap(int64_t offset, int64_t length);

  std::map<int64_t, int64_t> free_;                  // offset to length; no two touch
  std::set<std::pair<int64_t, int64_t>> by_length_;  // the same gaps: length, offset
};

}  // namespace kvpool::core
