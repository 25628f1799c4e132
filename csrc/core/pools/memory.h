#pragma once

#include "core/base/types.h"

namespace kvpool::core {

class Store;

// The bytes behind a store. Only a back end's Memory knows what they are.
class StoreMemory {};

// The bytes behind a pool's units. The books decide on the work; a back end carries it out, in
// the order of the calls.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual void zero(Unit unit) = 0;
  virtual void copy(Unit to, Unit from) = 0;
  // The units' bytes, one unit after another, fill the extents exactly.
  virtual void save(Units units, Store& store, std::span<const Extent> extents) = 0;
  virtual void load(Units units, Store& store, std::span<const Extent> extents) = 0;
  // As `save`, behind the work so far, but later work does not wait for it unless told to.
  virtual Ticket save_aside(Units units, Store& store, std::span<const Extent> extents) = 0;
  // Later work waits for that copy: on this device and, if it is given, on the store.
  virtual void await(Ticket ticket, Store* store) noexcept = 0;
};

}  // namespace kvpool::core
