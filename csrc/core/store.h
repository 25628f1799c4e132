#pragma once

#include <map>

#include "core/lease.h"
#include "core/pool.h"

namespace kvpool::backends {
class HostMemory;
}

namespace kvpool::core {

// The books of a backup store, in bytes. A backup may lie in several extents, so any free bytes
// serve and the store is never too fragmented for a backup that its free count admits.
class Store final : public Pool {
 public:
  Store(Ledger& ledger, std::string name, int64_t capacity);

  Usage usage() const override {
    return {capacity, capacity - draining_ - available_, draining_, 0, available_};
  }
  int64_t available() const { return available_; }

  const int64_t capacity;
  int64_t saves = 0;
  backends::HostMemory* memory = nullptr;  // opaque here: a pool's Memory knows how to use it

 private:
  friend class Ledger;
  friend class Auditor;

  std::vector<Extent> take(int64_t bytes);
  void give(const Saved& saved);
  void give(Extent extent);

  std::map<int64_t, int64_t> free_;  // offset to length; no two touch
  int64_t available_, draining_ = 0;
};

inline Store& store_of(const Lease& backup) { return *static_cast<Store*>(backup.pool); }

}  // namespace kvpool::core
