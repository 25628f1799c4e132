#pragma once

#include <string>
#include <vector>

#include "core/pools/drain.h"
#include "core/pools/pool.h"

namespace kvpool::core {

struct Pin;

// One pin on one lease. It covers the units before `end`: those that the lease had when pinned.
struct Hold {
  Ref<Lease> lease;  // it follows a move
  Pin* pin;
  Hold *older, *newer;  // on the same lease
  Drain* drains;
  int64_t end;
  int64_t amount;  // what it covered at first, which stays covered, held or draining

  int64_t covered() const {
    return lease->pool->drains() ? amount : lease->spent() ? 0 : lease->amount();
  }
};

// What to pin: a lease, or with `lease` null all that `owner` holds.
struct Pinnable {
  Owner* owner;
  Lease* lease;
};

// What a pin covers by index, whoever holds it, until this is destroyed. Only the pool knows more.
struct Cover {
  virtual ~Cover() = default;
  const Pool* pool = nullptr;
  int64_t amount = 0;
};

// One operation in flight.
struct Pin {
  uint32_t refs = 0;
  bool released = false, dropped = false, warned = false;
  bool fills = false;  // its work overwrites the leases from outside, as a receiver's does
  std::vector<Hold> holds;
  std::vector<Ref<Owner>> owners;  // after release only the first, to name in an error
  Pin *prev = nullptr, *next = nullptr;
  std::string label;
  double timeout = 0;
  uint64_t serial = 0;        // its place among the ledger's pins
  uint64_t after_serial = 0;  // the newest lease when it was made
  int64_t since = 0;
  Site pinned{}, ended_at{};
  std::unique_ptr<Cover> cover;
};

inline void dispose(Pin* pin) { delete pin; }

// That of a pin whose work overwrites the lease, or null.
inline const Hold* filling_hold(const Lease& lease) {
  const Hold* hold = lease.holds();
  while (hold && !hold->pin->fills) hold = hold->older;
  return hold;
}

}  // namespace kvpool::core
