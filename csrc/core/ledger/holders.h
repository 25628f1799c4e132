// Who holds what, as plain copies that stay valid while the books go on.
#pragma once

#include "core/pools/pin.h"

namespace kvpool::core {

struct Holding {
  const Pool* pool;
  int64_t amount;
  Site site;
};

struct Holder {
  bool is_pin;
  Name name;                 // an owner's id, or a pin's label
  std::vector<Name> owners;  // those that a pin names
  int64_t since;
  Site site;
  bool orphaned;
  std::vector<Holding> holdings;  // an owner's leases, or what a pin covers in each pool
};

Holder holder(const Owner& owner);
Holder holder(const Pin& pin);

// Every owner that holds something and every pin, oldest first. With `only`, just what they have
// in that pool.
std::vector<Holder> holders(const Ledger& ledger, const Pool* only = nullptr);

}  // namespace kvpool::core
