#pragma once

#include <bit>
#include <utility>

#include "core/base/list.h"
#include "core/pools/returns.h"

namespace kvpool::core {

// What an order of eviction notes on each of its items.
struct Stamp {
  Visit visit = {};   // its tier sets this, for when it next enters
  uint8_t kind = 0;   // under which it last did
  uint8_t queue = 0;  // that it is in
  Returns::Epoch since = 0;
  uint64_t serial = 0;  // larger if it entered later
  int64_t waiting = 0;  // its tokens that count as waiting to come back
};

// The policy of both tiers of a prefix cache. It knows nothing of prefixes or holders: a tier tells
// it what there is and what was used, and says who may go. `T` has `prev`, `next` and a `stamp`.
//
// At first there is one queue, and the least recently used goes first. Once `Returns` has evidence
// there is a queue for each kind, and of the items at their ends the one that is worth least goes.
template <class T>
class EvictionOrder {
 public:
  // Only while it is empty. With null it learns nothing.
  void learn_with(Returns* returns, size_t stock = 0) {
    returns_ = returns, stock_ = stock, by_kind_ = false;
  }
  bool has_learned() const { return by_kind_; }

  // It counts as just used.
  void enter(T& item, int64_t tokens, int64_t cost) {
    Stamp& stamp = item.stamp;
    stamp.serial = ++serial_;
    if (returns_) {
      stamp.kind = stamp.visit.kind, stamp.since = returns_->now(), stamp.waiting = tokens;
      returns_->begin_waiting(stamp.kind, tokens, stock_, cost);
    }
    uint8_t queue = by_kind_ ? stamp.kind : kByRecency;
    link(item, queue, queues_[queue].back());
    chosen_ = nullptr;
  }
  // `part` was split off `whole`, and is as old: it goes just before that, or just after.
  void enter_beside(T& whole, T& part, int64_t tokens, bool before) {
    part.stamp = whole.stamp;
    whole.stamp.waiting -= part.stamp.waiting = std::min(tokens, whole.stamp.waiting);
    link(part, whole.stamp.queue, before ? whole.prev : &whole);
  }
  void leave(T& item) {
    if (item.stamp.waiting) stop_waiting(item, Returns::Outcome::none);
    unlink(item);
  }
  // Whether its tokens were waiting. It keeps its place.
  bool came_back(T& item) {
    chosen_ = nullptr;
    return item.stamp.waiting && (stop_waiting(item, Returns::Outcome::hit), true);
  }

  // The next to go, of which there must be one. Those that entered after `spared` go last. One that
  // may not go is set aside until it is `reconsider`ed; by recency alone there is none, if a tier
  // reports a prefix's use from its end to its start.
  T& first(auto may_go, uint64_t spared = UINT64_MAX) {
    for (;;) {
      T& item = choose(may_go, spared);
      if (may_go(item)) return item;
      unlink(item), link(item, kAside, nullptr);
    }
  }
  void reconsider(T& item) {
    if (item.stamp.queue != kAside) return;
    unlink(item), link(item, by_kind_ ? item.stamp.kind : kByRecency, nullptr);
  }
  bool has_any_aside() const { return !queues_[kAside].empty(); }
  static bool is_aside(const T& item) { return item.stamp.queue == kAside; }

  uint64_t serial() const { return serial_; }
  // Until `visit` returns false. Before it has learned, from the first to go to the last.
  void each(auto visit) const {
    for (const List<T>& queue : queues_) {
      for (const T& item : queue) {
        if (!visit(item)) return;
      }
    }
  }

 private:
  static constexpr uint8_t kByRecency = Returns::kKinds, kAside = kByRecency + 1;

  void link(T& item, uint8_t queue, T* after) {
    queues_[item.stamp.queue = queue].insert_after(after, item);
    filled_ |= uint64_t{1} << queue;
  }
  void unlink(T& item) {
    List<T>& queue = queues_[item.stamp.queue];
    queue.remove(item);
    if (chosen_ == &item) chosen_ = nullptr;
    if (queue.empty()) filled_ &= ~(uint64_t{1} << item.stamp.queue);
  }
  void stop_waiting(T& item, Returns::Outcome outcome) {
    Stamp& stamp = item.stamp;
    returns_->end_waiting(stamp.kind, stamp.since, std::exchange(stamp.waiting, 0), outcome);
  }

  T& choose(auto may_go, uint64_t spared) {
    by_kind_ = by_kind_ || (returns_ && returns_->has_evidence());
    // A few at a time, so that no call stalls. They are older than all in the other queues.
    for (int i = 0; by_kind_ && i < 64 && !queues_[kByRecency].empty(); ++i) {
      T& item = *queues_[kByRecency].back();
      unlink(item), link(item, item.stamp.kind, nullptr);
    }
    if (!queues_[kByRecency].empty()) return *queues_[kByRecency].front();
    // An allocation often takes only part of an item.
    if (!chosen_ || chosen_at_ != returns_->now() || chosen_->stamp.serial > spared)
      chosen_ = &least_worth(may_go, spared), chosen_at_ = returns_->now();
    return *chosen_;
  }

  // The oldest goes unless another is clearly worth less. The more that the cache hits already, the
  // more a wrong guess would lose, and the clearer it must be.
  T& least_worth(auto may_go, uint64_t spared) {
    auto worth_of = [&](const T& item) {
      const Stamp& it = item.stamp;
      return it.serial > spared ? 1e300 : returns_->worth(it.kind, it.since, stock_);
    };
    std::pair<double, T*> least = {0, nullptr}, oldest = least;
    for (uint64_t left = filled_ & ~(uint64_t{1} << kAside); left; left &= left - 1) {
      const List<T>& queue = queues_[std::countr_zero(left)];
      T *front = queue.front(), *back = queue.back();
      double worth = worth_of(*front);
      if (!oldest.second || front->stamp.serial < oldest.second->stamp.serial)
        oldest = {worth, front};
      if (!least.second || worth < least.first) least = {worth, front};
      // If a kind comes back after a fixed time, as in a loop, its newest is the furthest from
      // that.
      if (back->stamp.since == front->stamp.since || worth_of(*back) >= least.first) continue;
      for (int i = 0; i < 4 && back != front; ++i, back = back->prev) {
        if (!may_go(*back)) continue;
        if ((worth = worth_of(*back)) < least.first) least = {worth, back};
        break;
      }
    }
    bool is_clear = oldest.first > (1 + returns_->share_hit()) * least.first;
    return *(is_clear && !returns_->is_behind_lru() ? least : oldest).second;
  }

  T* chosen_ = nullptr;
  Returns::Epoch chosen_at_ = 0;
  Returns* returns_ = nullptr;
  size_t stock_ = 0;
  bool by_kind_ = false;
  uint64_t serial_ = 0, filled_ = 0;  // the second has a bit for each queue
  std::array<List<T>, kAside + 1> queues_;
};

}  // namespace kvpool::core
