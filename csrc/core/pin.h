#pragma once

#include <string>
#include <vector>

#include "core/lease.h"

namespace kvpool::core {

struct Pin;

// One pin on one lease. It covers the units before `end`: those that the lease had when pinned.
struct Hold {
  Lease* lease;  // null once the lease is spent
  Pin* pin;
  Hold* next;  // on the same lease
  int64_t end;
};

// What to pin: a lease, or with `lease` null all that `owner` holds.
struct Pinnable {
  Owner* owner;
  Lease* lease;
};

// One operation in flight.
struct Pin {
  uint32_t refs = 0;
  bool released = false, dropped = false, warned = false;
  std::unique_ptr<Hold[]> storage;
  std::span<Hold> holds;
  std::vector<Ref<Owner>> owners;  // after release only the first, to name in an error
  std::vector<Ref<Lease>> drains;  // units given up under this pin
  Pin *prev = nullptr, *next = nullptr;
  std::string label;
  double timeout = 0;
  uint64_t after_serial = 0;  // the newest lease when it was made
  int64_t since = 0;
  Site pinned{}, ended_at{};
};

inline void dispose(Pin* pin) { delete pin; }

}  // namespace kvpool::core
