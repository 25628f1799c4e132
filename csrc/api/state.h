// What lies behind the public handles.
//
// References run one way, as in Python: lease to owner, everything to the ledger. So a record never
// outlives its ledger, and an owner's state dies with the last way to release its memory.
//
// The core's counts are not atomic, so a core::Ref is made, copied and dropped only under the
// ledger's mutex, and that includes those inside a Violation. A state is made before the call that
// fills it, so that running out of memory cannot leave a change behind.
#pragma once

#include <bit>
#include <mutex>

#include "core/cache/prefix_cache.h"
#include "core/pools/store.h"
#include "kvpool/kvpool.h"

namespace kvpool::detail {

using Lock = std::lock_guard<std::recursive_mutex>;

struct LedgerState : std::enable_shared_from_this<LedgerState> {
  // Runs `call` under the mutex, and turns a violation into the public error.
  template <class Call>
  auto locked(Call call) {
    Lock lock(mutex);
    try {
      return call();
    } catch (const core::Violation& violation) {
      raise(violation);
    }
  }
  // The same for a call that takes units, and returns false if a pool is short.
  template <class Call>
  void acquiring(Call call) {
    locked([&] {
      if (!call()) exhausted();
    });
  }
  [[noreturn, gnu::cold]] void raise(const core::Violation& violation);
  [[noreturn]] void exhausted() const;
  void warn(const std::string& message) const noexcept;

  // Recursive, because an exception can unwind through a half-made state while it is held.
  std::recursive_mutex mutex;
  core::Ledger books;
  std::function<void(const std::string&)> log;
};

struct Member {
  explicit Member(std::shared_ptr<LedgerState> ledger) : ledger(std::move(ledger)) {}
  Member(const Member&) = delete;
  const std::shared_ptr<LedgerState> ledger;
};

struct PoolState : Member {
  using Member::Member;
  core::UnitPool* record = nullptr;
};

struct BlocksState : Member {
  using Member::Member;
  core::Blocks* record = nullptr;
};

struct StoreState : Member {
  using Member::Member;
  core::Store* record = nullptr;
};

struct OwnerState : Member {
  using Member::Member;
  ~OwnerState();
  core::Ref<core::Owner> record;
  std::string reason;
};

struct LeaseState : Member {
  explicit LeaseState(std::shared_ptr<OwnerState> owner)
      : Member(owner->ledger), owner(std::move(owner)) {}
  ~LeaseState();
  const std::shared_ptr<OwnerState> owner;
  core::Ref<core::Lease> record;
};

struct PinState : Member {
  using Member::Member;
  ~PinState();
  core::Ref<core::Pin> record;
};

struct CacheState : Member {
  using Member::Member;
  ~CacheState();
  std::optional<core::PrefixCache> cache;
};

struct OrphansState : Member {
  using Member::Member;
  ~OrphansState();
  core::Orphans orphans;
};

struct Access {
  template <class Handle>
  static auto& state(Handle& handle) {
    return handle.state_;
  }
  template <class Error>
  static Error error(const std::string& message) {
    return Error(message);
  }
};

template <class Handle>
auto& state_of(const Handle& handle, const char* what) {
  auto& state = Access::state(handle);
  if (!state) core::bad_argument("this ", what, " handle is empty: never assigned, or moved from");
  return *state;
}

// Checked here and not by the core, because another ledger's records are under another mutex.
template <class Handle>
auto& record_of(const Handle& handle, const char* what, const LedgerState& ledger) {
  auto& state = state_of(handle, what);
  ledger.books.require_mine(&state.ledger->books, what);
  return *state.record;
}

// A handle to a new state, which has no record yet.
template <class Handle, class Parent>
Handle blank(const std::shared_ptr<Parent>& parent) {
  Handle handle;
  auto& state = Access::state(handle);
  state = std::make_shared<std::remove_reference_t<decltype(*state)>>(parent);
  return handle;
}

// Runs an acquiring `call(owner, out)` that issues `count` leases.
template <class Call>
std::vector<Lease> acquire(LedgerState& ledger, const Owner& owner, size_t count, Call call) {
  core::Owner& record = record_of(owner, "owner", ledger);
  std::vector<Lease> leases(count);
  for (Lease& lease : leases) lease = blank<Lease>(Access::state(owner));
  ledger.acquiring([&] {
    std::vector<core::Ref<core::Lease>> out;
    out.reserve(count);
    if (!call(record, out)) return false;
    for (size_t i = 0; i < count; ++i) Access::state(leases[i])->record = std::move(out[i]);
    return true;
  });
  return leases;
}

// The same for a `call(owner)` that returns one lease, or null.
template <class Call>
Lease acquire_one(LedgerState& ledger, const Owner& owner, Call call) {
  return acquire(ledger, owner, 1,
                 [&](core::Owner& to, auto& out) { return bool(out.emplace_back(call(to))); })[0];
}

std::vector<core::Lease*> records_of(const std::vector<Lease>& leases, const LedgerState& ledger);

// In libstdc++ and libc++ a source_location is one pointer to static data, so a site costs nothing.
inline core::Site pack(Site site) { return std::bit_cast<core::Site>(site); }
inline Site unpack(core::Site site) { return std::bit_cast<Site>(site); }

// Both need the mutex.
std::string story(const core::Violation& violation);
std::string stalled(const core::Pin& pin);

}  // namespace kvpool::detail
