#pragma once

#include "core/pools/lease.h"

namespace kvpool::core {

// Units, or a backup's bytes, that a lease gave up while pins covered them.
//
// A lease's later pins cover all that its earlier ones still do, so a drain waits for a run of
// them: from `oldest_pin` to the newest that there was. It is kept by the newest of those that is
// still in flight, which hands it down when it ends. So it costs the same under any number of pins.
struct Drain {
  Ref<Lease> lease;
  Fate fate;
  Site site;
  uint64_t serial, oldest_pin;
  PageList pages = {};
  std::unique_ptr<Contents> contents = {};

  // A leftist heap, with the drain that has the newest `oldest_pin` on top: it ends first.
  Drain *left = nullptr, *right = nullptr;
  int rank = 1;

  int64_t amount() const { return contents ? contents->amount : pages.size(); }
  Parting parting() const { return {lease.get(), fate, site}; }
};

inline Drain* merge(Drain* a, Drain* b) {
  if (!a || !b) return a ? a : b;
  if (a->oldest_pin < b->oldest_pin) std::swap(a, b);
  a->right = merge(a->right, b);
  if (!a->left || a->left->rank < a->right->rank) std::swap(a->left, a->right);
  a->rank = a->right ? a->right->rank + 1 : 1;
  return a;
}

template <class Visit>
void each_drain(const Drain* heap, const Visit& visit) {
  for (; heap; heap = heap->left) {  // only the way to the right is short
    visit(*heap);
    each_drain(heap->right, visit);
  }
}

}  // namespace kvpool::core
