#pragma once

#include <string>

#include "core/base/list.h"
#include "core/base/ref.h"
#include "core/base/text.h"
#include "core/base/types.h"

namespace kvpool::core {

class Ledger;
class Lease;

// An owner's id. A number is kept as its digits, and 17 is not "17".
struct Name {
  std::string text;
  bool is_number = false;

  std::string shown() const { return is_number ? printable(text) : quoted(text); }
  bool operator==(const Name&) const = default;
};

enum class Ending : uint8_t { open, retired, closed, dropped };

// How it came to be known that nobody is going to release what an owner holds.
enum class Loss : uint8_t { none, closed, unlisted, dropped };

// One scope, usually a request.
struct Owner {
  uint32_t refs = 0;
  uint32_t pins = 0;  // pins in flight that name it, or one of its leases
  Ending ending = Ending::open;
  Loss loss = Loss::none;
  uint32_t lease_count = 0;
  Ledger* ledger = nullptr;
  List<Lease> leases;
  uint64_t listed_at = 0;  // the last check that listed it
  uint64_t name_hash = 0;

  Owner *prev = nullptr, *next = nullptr;  // among the open owners
  int64_t zombie_checks = 0;
  Name name;
  Site created{}, ended_at{}, lost_at{};
  void* handle = nullptr;  // the front end's object for this record, while there is one

  bool ended() const { return ending != Ending::open; }
  bool orphaned() const { return loss != Loss::none; }
};

inline void dispose(Owner* owner) { delete owner; }

}  // namespace kvpool::core
