#pragma once

#include "core/base/list.h"

namespace kvpool::core {

// The policy of both tiers of a prefix cache: of what could be evicted, the least recently used
// goes first. It knows nothing of prefixes or holders. A tier tells it what there is and what was
// used, and says who may go. `T` lends it two pointers, `prev` and `next`.
template <class T>
class EvictionOrder {
 public:
  // It counts as just used.
  void enter(T& item) { items_.push_back(item); }
  // `part` was split off `whole`, and is as old: it goes just before that, or just after.
  void enter_before(T& whole, T& part) { items_.insert_after(whole.prev, part); }
  void enter_after(T& whole, T& part) { items_.insert_after(&whole, part); }
  void use(T& item) { leave(item), enter(item); }
  void leave(T& item) { items_.remove(item); }

  // The next to go, of which there must be one. A tier that reports a prefix's use from its end to
  // its start makes this the first that is asked.
  T& first(auto may_go) const {
    T* item = items_.front();
    while (!may_go(*item)) item = item->next;
    return *item;
  }

  // From the first to go to the last.
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  List<T> items_;
};

}  // namespace kvpool::core
