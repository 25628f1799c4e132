#pragma once

#include <bit>

#include "core/free_list.h"
#include "core/lease.h"
#include "core/memory.h"
#include "core/pool.h"

namespace kvpool::core {

struct PoolShape {
  std::string name;
  Kind kind = Kind::kv;
  int64_t capacity = 0;
  int64_t page_size = 1;
  int64_t window = 0;      // in tokens; 0 for none
  int64_t unit_bytes = 0;  // what a backup of one unit takes
  Memory* memory = nullptr;
};

// A pool of numbered pages or slots.
class UnitPool final : public Pool {
 public:
  UnitPool(Ledger& ledger, const PoolShape& shape, bool reuse_last);

  Usage usage() const override {
    return {capacity, capacity - draining_ - available(), draining_, 0, free_.size()};
  }
  int64_t available() const { return free_.size(); }

  int64_t whole_pages(int64_t tokens) const {
    return shift_ >= 0 ? tokens >> shift_ : tokens / page_size;
  }
  int64_t pages_for(int64_t tokens) const { return whole_pages(tokens + page_size - 1); }
  int64_t units_for(int64_t tokens) const { return kind == Kind::kv ? pages_for(tokens) : 1; }

  const int64_t capacity, page_size, window, unit_bytes;
  Memory* memory;  // null for books alone

 private:
  friend class Ledger;
  friend class Auditor;

  // Appends units to the lease, which has room for them.
  void take(Lease& lease, int64_t count) { free_.take(count, lease.units); }
  // Undoes that, so that the next call gets the same units as if this one had not been made.
  void put_back(Lease& lease) {
    free_.put_back(lease.held());
    lease.units.resize(lease.first);
  }
  // The lease gives up these units, and no pin covers them.
  void drop(const Lease& lease, int64_t from, int64_t to) { free_.give(lease.range(from, to)); }
  void begin_draining(const Lease& drain) { draining_ += drain.size(); }
  void end_draining(const Lease& drain) {
    draining_ -= drain.size();
    free_.give(drain.units);
  }

  FreeList free_;
  int64_t draining_ = 0;
  int shift_;  // log2(page_size), or -1
};

inline UnitPool& units_of(const Lease& lease) { return *static_cast<UnitPool*>(lease.pool); }

}  // namespace kvpool::core
