// The books of who holds what, and their pools.
#pragma once

#include <kvpool/leases.h>

#include <functional>

namespace kvpool {

// A unit counts under the first of held, draining, cached and free that fits.
struct Usage {
  int64_t capacity, held, draining, cached, free;
  bool operator==(const Usage&) const = default;
};

// Pages, states or slots, numbered from 1. Number 0 is padding: on top of the capacity, never
// handed out. A pool of Blocks shows their numbers, which its other pools draw on too.
class Pool {
 public:
  std::string name() const;
  int64_t available() const;  // what an allocation can get now: free and cached
  Usage usage() const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::PoolState> state_;
};

// `{kv, tokens}` for a sequence, `{pool}` for one state or slot.
struct Want {
  Pool pool;
  int64_t tokens = 0;
  bool zero = true;  // or else a state keeps old bytes, for a caller who overwrites them all
};

// An owner's lease, or what a pin covers in one pool.
struct Holding {
  std::string pool;  // its name
  int64_t amount;
  Site site;
};

// An owner that holds something, or a pin.
struct Holder {
  bool is_pin;
  std::string id;                   // or a pin's label
  std::vector<std::string> owners;  // those that a pin is on
  double age;                       // in seconds
  Site site;
  bool orphaned;
  std::vector<Holding> holdings;
};

class Ledger {
 public:
  // `log` hears of orphans as they are dropped, and of stalled pins; by default stderr does. It is
  // called with no lock held, on any thread, for as long as any handle lives. What it throws is
  // ignored.
  explicit Ledger(std::function<void(const std::string&)> log = {});

  // With a `window` of tokens, a growing sequence gives up the pages behind it.
  Pool kv_pool(std::string name, int64_t pages, int64_t page_size, int64_t window = 0) const;
  Pool slot_pool(std::string name, int64_t slots) const;
  // No open owner may have the same id.
  Owner owner(std::string id, Site site = Site::current()) const;

  // One lease for each want: all of them or none.
  std::vector<Lease> alloc(const Owner& owner, const std::vector<Want>& wants,
                           Site site = Site::current()) const;
  // Makes room for `n` more tokens (one count, or one for each) in all sequences or none.
  // A state is extended too, before the pass that consumes them.
  void extend(const std::vector<Lease>& seqs, int64_t n, Site site = Site::current()) const;
  void extend(const std::vector<Lease>& seqs, const std::vector<int64_t>& n,
              Site site = Site::current()) const;
  // Marks `n` more tokens as valid. A released or retired lease is skipped: a late result.
  void commit(const std::vector<Lease>& seqs, int64_t n, Site site = Site::current()) const;
  void commit(const std::vector<Lease>& seqs, const std::vector<int64_t>& n,
              Site site = Site::current()) const;

  // Covers what these hold now. `check` logs a pin once if it is older than `timeout` seconds.
  [[nodiscard]] Pin pin(const std::vector<Owner>& owners, std::string label, double timeout = 60,
                        Site site = Site::current()) const;
  [[nodiscard]] Pin pin(const std::vector<Lease>& leases, std::string label, double timeout = 60,
                        Site site = Site::current()) const;

  // The step check: throws while there are orphans.
  void check() const;
  // Given every owner that the scheduler can still reach, also finds those that it has lost, and
  // zombies: ended, with no pin left, and still listed after `grace` such checks.
  void check(const std::vector<Owner>& live, int64_t grace = 1, Site site = Site::current()) const;
  std::vector<Holder> holders() const;  // oldest first
  void audit() const;                   // recounts every unit
  uint64_t digest() const;              // equal on ranks that made the same calls

  // Lends the device memory out: no page or state may be held, or be acquired until `wake`. A sleep
  // usually means new weights, so it clears each cache, on the host too unless that is to be kept.
  // Backups stay. Take and run one more plan before the workers let go of their memory.
  void sleep(bool keep_host_cache = false, Site site = Site::current()) const;
  void wake() const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::LedgerState> state_;
};

}  // namespace kvpool
