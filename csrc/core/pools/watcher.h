#pragma once

#include "core/pools/pin.h"

namespace kvpool::core {

class UnitPool;
class Store;
struct Saved;

// Told of what the books have just done. Strict mode is one of these. It must not call the ledger,
// and cannot fail a call: the books are halfway through one.
class Watcher {
 public:
  virtual ~Watcher() = default;

  // The lease's last `count` units were free until now.
  virtual void taken(const Lease& lease, int64_t count, Site site) noexcept = 0;
  virtual void freed(UnitPool& pool, Units units, Parting parting) noexcept = 0;
  // More of a sequence's tokens have room, or a pass is about to change a state.
  virtual void grown(const Lease& lease, Site site) noexcept = 0;
  // Its tokens from `before` on are now committed.
  virtual void committed(const Lease& lease, int64_t before, Site site) noexcept = 0;
  // After the last `grown` or `committed` of a batch.
  virtual void finished_batch() noexcept = 0;
  // Its last unit was filled with a copy of another.
  virtual void copied(const Lease& lease, Unit from, Site site) noexcept = 0;
  // The state's slot became a checkpoint, or stopped being one.
  virtual void checkpointed(const Lease& state, bool is_checkpoint, Site site) noexcept = 0;
  virtual void sent(const Lease& state, Site site) noexcept = 0;
  // Each has a lease for each of the backup's parts.
  virtual void saved(const Lease& backup, std::span<Lease* const> from) noexcept = 0;
  virtual void restored(const Saved& saved, std::span<const Ref<Lease>> to, Site site) noexcept = 0;
  // Before its bytes return to the store.
  virtual void discarding(const Saved& saved) noexcept = 0;

  // Whole units of a pool were copied to the host tier, or are about to be read or dropped there.
  virtual void mirrored(const Store& store, UnitPool& pool, std::span<const Extent> extents,
                        Ticket ticket, const Lease& source, Site site) noexcept = 0;
  virtual void reading(const Store& store, std::span<const Extent> extents,
                       bool drops) noexcept = 0;
  // The lease's own units were loaded from there.
  virtual void loaded(const Lease& lease, Site site) noexcept = 0;

  // For the ring of events. `what` is a literal.
  virtual void note(const char* what, Owner* owner, const Pool* pool, int64_t amount,
                    Site site) noexcept = 0;
  virtual void note(const char* what, const Pin& pin, Site site) noexcept = 0;
};

}  // namespace kvpool::core
