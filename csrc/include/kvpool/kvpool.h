// kvpool's books for a C++ scheduler: who holds which page or slot. The tensors stay the caller's.
//
// Every class but the two errors is a shared handle: copies name the same thing, and keep its
// ledger alive. Any thread may make any call. A call that throws takes and gives up nothing. A bad
// argument, such as an empty (default or moved-from) handle, is a std::invalid_argument.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <source_location>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace kvpool {

namespace detail {
struct Access;
struct LedgerState;
struct PoolState;
struct OwnerState;
struct LeaseState;
struct PinState;
struct CacheState;
struct OrphansState;
}  // namespace detail

// The caller's line, for errors. A wrapper can pass on its own caller's.
using Site = std::source_location;

// In pages or slots. A unit counts under the first of held, draining, cached and free that fits.
struct Usage {
  int64_t capacity, held, draining, cached, free;
  bool operator==(const Usage&) const = default;
};

// Pages or slots, numbered from 1. Number 0 is padding: on top of the capacity, never handed out.
class Pool {
 public:
  std::string name() const;
  int64_t available() const;  // what an allocation can get now: free and cached
  Usage usage() const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::PoolState> state_;
};

// One scope, usually a request. Dropping its last handle, and the last of its leases', while it
// holds something makes an orphan: no destructor releases memory.
class Owner {
 public:
  std::string id() const;
  bool ended() const;
  std::string reason() const;  // what the first `retire` was given

  // Releases all that it holds and ends it. Only the first call returns true.
  bool retire(std::string reason, Site site = Site::current()) const;
  // Ends an owner that holds nothing. If it holds something, it is an orphan.
  void close(Site site = Site::current()) const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::OwnerState> state_;
};

// An owner's hold on a sequence's pages or on one slot, spent once.
class Lease {
 public:
  Owner owner() const;
  bool released() const;  // whether it is spent, in any way
  void release(Site site = Site::current()) const;
  // Spends the lease and returns a new one for the same units.
  Lease move_to(const Owner& owner, Site site = Site::current()) const;

  // Of a slot:
  int32_t slot(Site site = Site::current()) const;

  // Of a sequence: `tokens` have room, and the first `committed` of them are valid.
  int64_t tokens(Site site = Site::current()) const;
  int64_t committed(Site site = Site::current()) const;
  std::vector<int32_t> pages(Site site = Site::current()) const;  // 0 behind the window
  // The pages of tokens `start` to `stop`, for a transfer. They must be committed.
  std::vector<int32_t> committed_pages(int64_t start, int64_t stop,
                                       Site site = Site::current()) const;
  void truncate(int64_t tokens, Site site = Site::current()) const;  // not below `committed`
  // Shares the first `tokens`, which must be committed and fill whole pages.
  Lease fork(const Owner& owner, int64_t tokens, Site site = Site::current()) const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::LeaseState> state_;
};

// One operation in flight. What it covers is not reused until it is released. Dropping its last
// handle before that makes an orphan.
class Pin {
 public:
  bool released() const;
  void release(Site site = Site::current()) const;  // once, after the work has finished

 private:
  friend detail::Access;
  std::shared_ptr<detail::PinState> state_;
};

// `{kv, tokens}` for a sequence, `{slots}` for one slot.
struct Want {
  Pool pool;
  int64_t tokens = 0;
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
  void extend(const std::vector<Lease>& seqs, int64_t n, Site site = Site::current()) const;
  void extend(const std::vector<Lease>& seqs, const std::vector<int64_t>& n,
              Site site = Site::current()) const;
  // Marks `n` more tokens as valid. A released or retired sequence is skipped: a late result.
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
  void audit() const;       // recounts every unit
  uint64_t digest() const;  // equal on ranks that made the same calls

 private:
  friend detail::Access;
  std::shared_ptr<detail::LedgerState> state_;
};

// Shares committed pages by their tokens. Equal tokens under different salts share nothing.
class PrefixCache {
 public:
  explicit PrefixCache(const std::vector<Pool>& pools);  // KV pools of one page size

  // One sequence for each pool, with the longest prefix short of the last token that all can serve.
  std::vector<Lease> match(const Owner& owner, std::span<const int64_t> token_ids,
                           const std::string& salt = {}, Site site = Site::current()) const;
  // The tokens that `match` would find.
  int64_t peek(std::span<const int64_t> token_ids, const std::string& salt = {}) const;
  // Shares the whole pages of these committed tokens, given one sequence for each pool. Those from
  // `match` remember its salt: none need be given, and another is refused.
  void insert(const std::vector<Lease>& seqs, std::span<const int64_t> token_ids,
              const std::string& salt = {}, Site site = Site::current()) const;
  void clear() const;  // forgets everything, and older sequences insert nothing
  void forget(const std::string& salt) const;  // the same for one salt

 private:
  friend detail::Access;
  std::shared_ptr<detail::CacheState> state_;
};

// A bug in the caller. `what()` tells where the memory was acquired, released and touched.
class OwnershipError : public std::logic_error {
 public:
  enum class Kind { double_release, use_after_release, orphan, zombie, uncommitted, corruption };

  Kind kind;
  std::string owner;  // its id; empty if there is none

  // Retires the orphaned owners, if any. With `pins`, also ends dropped pins: for a caller who
  // knows that their work has stopped.
  void reclaim(bool pins = false, Site site = Site::current()) const;

 private:
  friend detail::Access;
  explicit OwnershipError(const std::string& story) : std::logic_error(story) {}
  std::shared_ptr<detail::OrphansState> state_;
};

// Ordinary: the pool is short. Amounts are in pages or slots.
class PoolExhausted : public std::runtime_error {
 public:
  std::string pool;  // its name
  int64_t wanted, available, draining;
  bool never_fits;  // waiting cannot help

 private:
  friend detail::Access;
  explicit PoolExhausted(const std::string& message) : std::runtime_error(message) {}
};

}  // namespace kvpool
