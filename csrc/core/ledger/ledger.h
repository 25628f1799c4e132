#pragma once

#include <functional>
#include <unordered_map>

#include "core/base/digest.h"
#include "core/base/recalled.h"
#include "core/ledger/timeline.h"
#include "core/ledger/violation.h"
#include "core/pools/admission.h"
#include "core/pools/unit_pool.h"

namespace kvpool::core {

class Store;

struct Want {
  UnitPool* pool;
  int64_t tokens = 0;
  bool zero = true;  // for a state
};

[[noreturn, gnu::cold, gnu::noinline]] void named_twice(const Lease& lease);

struct Findings {
  std::vector<Violation> violations;
  std::vector<Ref<Pin>> stalled;  // each comes again until the front end sets its `warned`
};

// In tokens, over all of a ledger's prefix caches.
struct Hits {
  int64_t asked = 0, found = 0, on_host = 0;  // the last are those that only a host tier had
};

// The books. The front end makes one call at a time (Python's under the interpreter lock), and no
// call runs the front end's code, so each is atomic.
//
// A caller's bug throws a Violation, and a bad argument std::invalid_argument, before anything
// changes. Running short is ordinary and must be cheap, so it does not throw: the call returns
// null or false, and `admission.shortage()` says why. Each call that acquires first throws, once,
// any orphan that was dropped since the last one.
class Ledger {
 public:
  class Grant;

  explicit Ledger(bool reuse_last = false) : reuse_last(reuse_last) {}
  Ledger(const Ledger&) = delete;
  ~Ledger();

  // ledger.cpp: pools and owners
  // `prepare` is the front end's part of making the pool: if it throws, none is added.
  UnitPool& add_pool(const PoolShape& shape, const std::function<void(UnitPool&)>& prepare = {});
  template <class P, class... Arguments>
  P& add(Arguments... arguments) {
    auto pool = std::make_unique<P>(PoolContext{*this, watcher, serial_, reuse_last},
                                    std::move(arguments)...);
    pool->index = pools_.size();
    return static_cast<P&>(*pools_.emplace_back(std::move(pool)));
  }
  Ref<Owner> open(Name name, Site site);
  bool retire(Owner& owner, Site site);
  void close(Owner& owner, Site site);
  // If it holds units of a shadow pool: releases all else, and makes it an orphan.
  bool leaks_a_shadow(Owner& owner, Site site);

  // lease.cpp: the life of a lease
  Lease* alloc(Owner& owner, const Want& want, Site site);
  bool alloc(Owner& owner, std::span<const Want> wants, std::vector<Ref<Lease>>& out, Site site);
  void release(Lease& lease, Site site);
  Lease& move(Lease& lease, Owner& to, Site site);
  // Its bytes are no longer what the books say, so that it is good for nothing but release.
  void spoil(Lease& lease, std::string reason, Site site);

  // sequence.cpp: growing and shrinking
  bool extend(std::span<Lease* const> seqs, Counts tokens, Site site);
  void commit(std::span<Lease* const> leases, Counts tokens, Site site);
  void truncate(Lease& seq, int64_t tokens, Site site);

  // window.cpp: gives sequences room for the last window of `tokens` alone, to receive it into.
  // The tokens before that count as committed and given up.
  bool skip_to_window(std::span<Lease* const> seqs, int64_t tokens, Site site);

  // fork.cpp: a sequence's committed tokens (by default all), or a copy of a state
  Lease* fork(Lease& parent, Owner& owner, std::optional<int64_t> tokens, Site site);
  // A copy of a state as the passes launched so far will leave it.
  Lease* capture(Lease& state, Owner& owner, Site site);
  // A state is about to be copied by someone else.
  void send(const Lease& state, Site site);

  // pin.cpp: work in flight
  Ref<Pin> pin(std::span<const Pinnable> items, std::string label, double timeout, Site site,
               bool fills = false);
  Ref<Pin> pin(std::span<Owner* const> owners, std::string label, double timeout, Site site,
               bool fills = false);
  void release(Pin& pin, Site site);

  // backup.cpp: retraction
  Lease* save(Store& store, Owner& owner, Site site, bool keep_shared = false);
  bool restore(Lease& backup, std::vector<Ref<Lease>>& out, Site site);

  // blocks.cpp: memory that is in other processes
  Store& add_host_store(Blocks& blocks, std::string name, int64_t count);
  CopyPlan take_plan(Blocks& blocks);
  // The pass that follows the next plan is to compute some of its committed tokens.
  void promise(Lease& lease);
  void require_plans_taken() const;  // before a wake

  // sleep.cpp: lending the device memory out
  void sleep(bool keep_host_cache, Site site);
  void wake();
  bool asleep() const { return asleep_; }
  uint64_t wakes() const { return wakes_; }
  void require_awake(Kind kind = Kind::kv) const {
    if (asleep_ && kind != Kind::slot) [[unlikely]] {
      used_asleep();
    }
  }

  // check.cpp: orphans and zombies
  // The last handle is gone. Returns what to log, if that made an orphan.
  std::optional<Violation> drop(Owner& owner, Site site);
  std::optional<Violation> drop(Pin& pin, Site site);
  Findings check(std::optional<std::span<Owner* const>> live, int64_t grace, Site site);
  // Returns the owners that it retired.
  std::vector<Ref<Owner>> reclaim(const Orphans& orphans, bool pins, Site site);

  // audit.cpp: throws a corruption if the books do not add up.
  void audit();

  uint64_t digest() const { return digest_.value(); }
  const List<Owner>& owners() const { return open_; }
  const List<Pin>& pins() const { return pins_; }
  const std::vector<std::unique_ptr<Pool>>& pools() const { return pools_; }

  // Finds a lease that one batch names twice.
  uint64_t begin_batch() { return ++batch_; }
  void require_once(Lease& lease, uint64_t batch) const {
    require_mine(lease.pool->ledger, "lease");
    if (std::exchange(lease.batch_, batch) == batch) [[unlikely]] {
      named_twice(lease);
    }
  }
  // Their pool, if they are live sequences of one pool of this ledger and none comes twice.
  UnitPool* plain_pool(std::span<Lease* const> seqs);
  static bool is_in(const Lease& lease, uint64_t batch) { return lease.batch_ == batch; }
  void require_mine(const Ledger* ledger, const char* what) const {
    if (ledger != this) [[unlikely]] {
      bad_argument("this ", what, " belongs to another ledger");
    }
  }

  // For the prefix cache and shadow pools, which make calls of their own with a Grant.
  void report_dropped() {
    if (unreported_) [[unlikely]] {
      throw_unreported();
    }
  }
  void require_open(Owner& owner, const Pool& pool, int64_t amount, Site site) const;
  // Lets others hold the lease's first units too.
  void share(Lease& lease, int64_t count, Run* onto = nullptr) {
    units_of(lease).share(lease.pages_, count, onto);
  }
  void spend(Lease& lease, Fate fate, Site site);
  // Adds a decision to the digest.
  void record(uint64_t value) { digest_.mix(value); }
  void note(const char* what, const Lease& lease, int64_t amount, Site site) {
    if (watcher) [[unlikely]]
      watcher->note(what, lease.owner.get(), lease.pool, amount, site);
  }
  // An epoch begins whenever a prefix cache is told to forget.
  int64_t epoch() const { return epoch_; }
  void begin_epoch() { record(++epoch_); }
  // From now on its tokens, and those of its forks, may be cached under this salt alone.
  void settle_salt(Lease& lease, const Ref<Salt>& salt);
  // Its tokens were computed elsewhere: under this salt if that is known, and perhaps outdated.
  void inherit(Lease& lease, const std::string* salt, bool outdated);

  const bool reuse_last;
  Admission admission;
  Hits hits;
  Watcher* watcher = nullptr;
  Timeline timeline;
  void* handle = nullptr;  // the front end's object for this ledger

 private:
  friend class Auditor;
  friend void dispose(Lease* lease);

  void end(Owner& owner, Ending ending, Site site);

  Lease& issue(Owner& owner, Pool& pool, int64_t room, Site site);
  void take(Lease& lease, int64_t count, Site site);
  void give_up(Lease& lease, int64_t from, int64_t to, Site site);
  void share_origin(Lease& lease);
  Lease* copy_state(Lease& state, Owner& owner, bool is_capture, Site site);
  bool extend_plainly(UnitPool& pool, std::span<Lease* const> seqs, auto tokens, auto lacking);
  bool commit_plainly(std::span<Lease* const> seqs, auto tokens);
  [[gnu::noinline]] bool extend_any(std::span<Lease* const> seqs, Counts tokens, Site site);
  [[gnu::noinline]] void commit_any(std::span<Lease* const> leases, Counts tokens, Site site);
  void slide(Lease& seq, int64_t first, Site site);
  bool fits_after_sliding(std::span<Lease* const> seqs, Counts tokens);

  static bool is_promised(const Lease& lease) {
    return lease.promised_in_ && lease.promised_in_ == units_of(lease).blocks->step;
  }
  void require_computed(const Lease& lease, const char* what) const;

  Ref<Pin> pin_each(auto items, std::string&& label, double timeout, Site site, bool fills);
  static void cover(Pin& pin, auto items);
  void uncover(Pin& pin);
  void give_up_pinned(Lease& lease, int64_t from, int64_t to, Site site);
  void give_up_contents(Lease& lease, Site site);
  Drain& begin_drain(Lease& lease, const Hold& oldest, int64_t units, Site site);
  void unpin(Pin& pin, Site site);
  void hand_down(Hold& hold);
  void end_drains();

  [[gnu::cold, gnu::noinline]] void throw_unreported();
  Owner* call_roll(std::span<Owner* const> live, int64_t grace, int64_t& zombies, Site site);
  void lose(Owner& owner, Loss loss, Site site);
  void find(Owner& owner);
  Orphans orphans() const;

  Digest digest_;
  uint64_t serial_ = 0, pin_serial_ = 0, drain_serial_ = 0, batch_ = 0, checks_ = 0;
  int64_t epoch_ = 0;
  int64_t holding_ = 0;  // open owners with a lease
  int64_t orphans_ = 0;  // owners and pins
  bool unreported_ = false, asleep_ = false;
  uint64_t wakes_ = 0;
  Recalled<Lease> plain_;  // the last plain batch, until a lease is spent or spoiled
  Recalled<Owner> roll_;   // open owners, with all that hold anything, until one acquires or ends
  List<Lease> spares_;     // spent records, kept with their buffers to save two mallocs a lease
  int spare_count_ = 0;
  std::vector<Hold> spare_holds_;                // empty
  std::vector<std::unique_ptr<Drain>> drained_;  // while a pin is being released
  List<Owner> open_;
  List<Pin> pins_;
  std::unordered_multimap<uint64_t, Owner*> by_name_;
  std::vector<std::unique_ptr<Pool>> pools_;
};

// How one call issues leases to an owner, once they have been admitted. Unless it is kept, it takes
// them all back: a back end can fail halfway through a batch.
class Ledger::Grant {
 public:
  Grant(Ledger& ledger, Owner& owner, Site site)
      : ledger_(ledger),
        owner_(&owner),
        site_(site),
        last_(owner.leases.back()),
        before_(ledger.digest_) {}
  Grant(const Grant&) = delete;
  ~Grant() {
    if (owner_) [[unlikely]] {
      undo(ledger_, *owner_, last_, before_);
    }
  }
  void keep() { owner_ = nullptr; }

  Lease& fresh(const Want& want);
  Lease& with(Pool& pool, std::unique_ptr<Contents> contents);
  // One that goes on from earlier tokens. Its pages will start at `first`, and it has none yet.
  Lease& resume(UnitPool& pool, Progress progress, int64_t first = 0);
  // Appends pages that others have too.
  void share(Lease& lease, Units units);
  // Each of these gives a resumed lease the units that it lacks: free ones, copies of others, or a
  // slot that was taken from the cache.
  void fill(Lease& lease);
  void fill_from(Lease& lease, Units sources);
  void fill_with(Lease& state, Unit slot) { state.pages_.append(slot), ledger_.record(slot); }

 private:
  // Static, so that a Grant can live in registers.
  [[gnu::cold, gnu::noinline]] static void undo(Ledger& ledger, Owner& owner, Lease* last,
                                                Digest before);

  Ledger& ledger_;
  Owner* owner_;
  Site site_;
  Lease* last_;
  Digest before_;
};

}  // namespace kvpool::core
