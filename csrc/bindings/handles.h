// Python's objects for the books' records.
//
// References run one way: lease to owner, owner to its pools, everything to the ledger. So a record
// never outlives its ledger, and an owner's object dies at the moment that the last way to release
// its memory is dropped. A record points back at its object without counting.
//
// Python code can run at any allocation (the collector) and in any conversion (`__index__`), and it
// may call the ledger. So each binding converts first, then makes one call into the books with
// nothing in between, and holds a Ref to each result before it allocates again.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/runtime.h"

namespace kvpool::bindings {

namespace nb = nanobind;
using core::Ref;

// Python is told of every reference (`traverse`), but cuts only those that a user's own objects can
// close into a cycle (`clear`), so that the order above also holds in the collector. `clear`
// empties a field before it lets go, since letting go can run code that reads the field.
#define KVPOOL_VISIT(object) Py_VISIT((object).ptr())

// How many owners' and leases' objects have been freed, whose addresses others may have now.
inline uint64_t handles_freed = 0;

// The records behind the last list of objects, since a step hands the same list to several calls.
template <class Record>
class Unwrapped {
 public:
  using Records = std::span<Record* const>;

  // Valid until Python code next runs. Nothing, if `unwrap(object, record)` refuses one.
  std::optional<Records> of(std::span<PyObject* const> objects, auto unwrap) {
    if (freed_ == handles_freed && objects_.is(objects)) return records_;
    objects_.forget();
    records_.resize(objects.size());
    Record** out = records_.data();
    for (PyObject* object : objects) {
      if (!unwrap(object, *out++)) return {};
    }
    objects_.keep(objects);
    freed_ = handles_freed;
    return records_;
  }

 private:
  core::Recalled<PyObject> objects_;
  std::vector<Record*> records_;
  uint64_t freed_ = 0;
};

struct LedgerHandle : runtime::Runtime {
  LedgerHandle(nb::handle self, std::optional<runtime::Strictness> strictness,
               nb::object on_violation)
      : Runtime(strictness), self(self), on_violation(std::move(on_violation)) {
    books.handle = this;
  }

  int64_t violations = 0;
  core::Site backdated{};  // while set, the line of the calls that kvpool's own code makes
  nb::handle self;
  nb::object on_violation;
  nb::object journal;     // the violations so far, as plain data
  nb::object on_acquire;  // for testing: called with the pool, before each acquiring call
  Unwrapped<core::Lease> sequences;
  Unwrapped<core::Owner> owners;
  std::vector<core::Lease*> leases;  // scratch for a batch of several kinds
  std::vector<core::Pinnable> items;

  int traverse(visitproc visit, void* arg) {
    KVPOOL_VISIT(on_violation);
    KVPOOL_VISIT(on_acquire);
    return 0;
  }
  void clear() { std::exchange(on_violation, {}), std::exchange(on_acquire, {}); }
};

inline LedgerHandle& handle_of(const core::Ledger& books) {
  return *static_cast<LedgerHandle*>(books.handle);
}

// Anything that belongs to a ledger.
struct Member {
  explicit Member(LedgerHandle& ledger) : keep(nb::borrow(ledger.self)), ledger(ledger) {}
  Member(const Member&) = delete;

  nb::object keep;
  LedgerHandle& ledger;

  int traverse(visitproc visit, void* arg) {
    KVPOOL_VISIT(keep);
    return 0;
  }
  void clear() {}
};

struct PoolHandle : Member {
  PoolHandle(LedgerHandle& ledger, core::Pool& made, nb::handle self)
      : Member(ledger), pool(&made) {
    pool->handle = self.ptr();
  }
  ~PoolHandle() {
    pool->handle = nullptr;
    ledger.drop(*pool);
  }

  core::Pool* const pool;
  nb::object storages;  // keeps the tensors' bytes, whatever becomes of the Python half
};

struct UnitPoolHandle : PoolHandle {
  using PoolHandle::PoolHandle;
  core::UnitPool& units() const { return *static_cast<core::UnitPool*>(pool); }
  backends::PoolMemory* memory() const { return runtime::Runtime::memory(units()); }
};
template <core::Kind>
struct PoolOf : UnitPoolHandle {
  using UnitPoolHandle::UnitPoolHandle;
};

// Reports show a Blocks for as long as one of its pools, or its store, lives.
template <class Handle>
struct OfBlocks : Handle {
  using Handle::Handle;

  nb::object blocks;

  int traverse(visitproc visit, void* arg) {
    KVPOOL_VISIT(blocks);
    return Member::traverse(visit, arg);
  }
};
using StoreHandle = OfBlocks<PoolHandle>;  // `blocks` is null if it has bytes of its own

struct OwnerHandle : Member {
  OwnerHandle(LedgerHandle& ledger, nb::handle self, Ref<core::Owner> made, nb::object id)
      : Member(ledger), self(self), record(std::move(made)), id(std::move(id)) {
    record->handle = this;
  }
  ~OwnerHandle();

  // `lease.pool` must outlive the user's own reference.
  void keep_pool(const core::Pool& pool) {
    for (const nb::object& kept : pools) {
      if (kept.ptr() == pool.handle) return;
    }
    pools.push_back(nb::borrow(static_cast<PyObject*>(pool.handle)));
  }

  nb::handle self;
  Ref<core::Owner> record;
  nb::object id, reason;
  std::vector<nb::object> pools;

  int traverse(visitproc visit, void* arg) {
    KVPOOL_VISIT(id);
    KVPOOL_VISIT(reason);
    for (const nb::object& pool : pools) KVPOOL_VISIT(pool);
    return Member::traverse(visit, arg);
  }
  void clear() { std::exchange(reason, {}); }
};

inline OwnerHandle* handle_of(const core::Owner& owner) {
  return static_cast<OwnerHandle*>(owner.handle);
}

struct LeaseHandle {
  LeaseHandle(nb::handle self, Ref<core::Lease> lease)
      : owner(nb::borrow(handle_of(*lease->owner)->self)), self(self), record(std::move(lease)) {
    record->handle = self.ptr();
  }
  LeaseHandle(const LeaseHandle&) = delete;
  ~LeaseHandle() {
    ++handles_freed;
    if (record->handle == self.ptr()) record->handle = nullptr;
  }
  LedgerHandle& ledger() const { return handle_of(*record->pool->ledger); }

  nb::object owner;
  nb::handle self;
  Ref<core::Lease> record;

  int traverse(visitproc visit, void* arg) {
    KVPOOL_VISIT(owner);
    return 0;
  }
  void clear() {}
};
template <core::Kind>
struct LeaseOf : LeaseHandle {
  using LeaseHandle::LeaseHandle;
};

struct PinHandle : Member {
  using Member::Member;
  ~PinHandle();

  Ref<core::Pin> record;
};

// What an OrphanError can reclaim.
struct OrphansHandle : Member {
  using Member::Member;

  core::Orphans orphans;
};

// The handles' types, for telling them apart quickly. They are final, and only kvpool makes them.
struct HandleTypes {
  PyTypeObject *owner, *pin, *lease[5];
};
inline HandleTypes handle_types;

// nb::inst_ptr is a call, and a decode step unwraps over a thousand objects. Only `make` creates
// them, so each type's C++ half lies at one offset, which it notes here.
template <class T>
inline ptrdiff_t payload_offset = 0;

template <class T>
T& payload(nb::handle object) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(object.ptr()) + payload_offset<T>);
}

// A lease's object: the one that it has, or else a new one, whose owner then keeps its pool.
nb::object wrap(Ref<core::Lease> lease);
nb::object wrap(std::span<const Ref<core::Lease>> leases);

// The one way up to kvpool's Python half: a name in the module that it has registered.
inline nb::handle hooks;
inline nb::object hook(const char* name) { return hooks.attr(name); }

}  // namespace kvpool::bindings
