// One range of block numbers for every kind of layer, and the copies that it asks of the workers.
#pragma once

#include <kvpool/copy_plan.h>
#include <kvpool/ledger.h>

namespace kvpool {

// Blocks on the host, for a cache's host tier and for backups alike. The workers have their bytes.
class HostStore {
 public:
  std::string name() const;
  int64_t available() const;  // free and cached: a backup evicts from the host tier
  Usage usage() const;

  // Spends the owner's sequences and states, which must be at rest, and returns their backup. It
  // refers to the pages that the host tier has, and the plan copies the rest. With `keep_shared`, a
  // sequence's first pages stay on the device for as far as another lease holds them too.
  Lease save(const Owner& owner, bool keep_shared = false, Site site = Site::current()) const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::StoreState> state_;
};

// Which earlier tokens a pass reads: by default all. A growing sequence gives up the other pages.
struct Attention {
  int64_t window = 0;  // this many,
  int64_t chunk = 0;   // or back to the last multiple of this
};

// Blocks 1 to `count`; block 0 is padding. A page or a state of its pools is one block, so they
// share one budget and one order of eviction.
class Blocks {
 public:
  Blocks(const Ledger& ledger, int64_t count, std::string name = "blocks");

  std::string name() const;
  int64_t available() const;
  Usage usage() const;

  Pool kv_pool(std::string name, int64_t page_size, Attention attention = {}) const;
  // Without `zero` no plan zeroes a new state: for an engine whose first pass does not read it.
  Pool state_pool(std::string name, bool zero = true) const;
  HostStore host_store(int64_t count, std::string name = "host") const;  // at most one

  // The work booked since the last call. Take one each step, after the step's last allocation.
  [[nodiscard]] CopyPlan take_plan() const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::BlocksState> state_;
};

}  // namespace kvpool
