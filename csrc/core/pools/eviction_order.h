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
// there is a queue for each kind, and of their oldest items the one that is worth least goes.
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
  }
  // `part` was split off `whole`, and is as old: it goes just before that, or just after.
  void enter_beside(T& whole, T& part, int64_t tokens, bool before) {
    part.stamp = whole.stamp;
    whole.stamp.waiting -= part.stamp.waiting = std::min(tokens, whole.stamp.waiting);
    link(part, whole.stamp.queue, before ? whole.prev : &whole);
  }
  void leave(T& item) {
    if (item.stamp.waiting) stop_waiting(item, /*came_back=*/false);
    unlink(item);
  }
  // Whether its tokens were waiting. It keeps its place.
  bool came_back(T& item) { return item.stamp.waiting && (stop_waiting(item, true), true); }

  // The next to go, of which there must be one. Those that entered after `spared` go last. One that
  // may not go is set aside until it is `reconsider`ed; by recency alone there is none, if a tier
  // reports a prefix's use from its end to its start.
  T& first(auto may_go, uint64_t spared = UINT64_MAX) {
    for (;;) {
      T& item = *queues_[choose(spared)].front();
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
    if (queue.empty()) filled_ &= ~(uint64_t{1} << item.stamp.queue);
  }
  void stop_waiting(T& item, bool came_back) {
    Stamp& stamp = item.stamp;
    returns_->end_waiting(stamp.kind, stamp.since, std::exchange(stamp.waiting, 0), came_back);
  }

  uint8_t choose(uint64_t spared) {
    by_kind_ = by_kind_ || (returns_ && returns_->has_evidence());
    if (!by_kind_) return kByRecency;
    // A few at a time, so that no call stalls. They are older than all in the other queues.
    for (int i = 0; i < 64 && !queues_[kByRecency].empty(); ++i) {
      T& item = *queues_[kByRecency].back();
      unlink(item), link(item, item.stamp.kind, nullptr);
    }
    if (!queues_[kByRecency].empty()) return kByRecency;
    // An allocation often takes only part of an item.
    const T* last = queues_[choice_.queue].front();
    Choice same{choice_.queue, last ? last->stamp.serial : 0, spared, filled_, returns_->now()};
    if (last && same == choice_) return choice_.queue;
    const Stamp& chosen = least_worth(spared);
    choice_ = {chosen.queue, chosen.serial, spared, filled_, returns_->now()};
    return chosen.queue;
  }

  // Recency is seldom far wrong, so the oldest goes unless another is clearly worth less.
  const Stamp& least_worth(uint64_t spared) {
    constexpr double kClearly = 1.5, kPriceless = 1e300;
    std::pair<double, const Stamp*> least = {0, nullptr}, oldest = least;
    for (uint64_t left = filled_ & ~(uint64_t{1} << kAside); left; left &= left - 1) {
      const Stamp& it = queues_[std::countr_zero(left)].front()->stamp;
      double worth = it.serial > spared ? kPriceless : returns_->worth(it.kind, it.since, stock_);
      if (!least.second || worth < least.first) least = {worth, &it};
      if (!oldest.second || it.serial < oldest.second->serial) oldest = {worth, &it};
    }
    return *(oldest.first > kClearly * least.first ? least : oldest).second;
  }

  struct Choice {
    uint8_t queue = 0;
    uint64_t serial = 0, spared = 0, filled = 0;
    Returns::Epoch epoch = 0;
    bool operator==(const Choice&) const = default;
  };

  Choice choice_;
  Returns* returns_ = nullptr;
  size_t stock_ = 0;
  bool by_kind_ = false;
  uint64_t serial_ = 0, filled_ = 0;  // the second has a bit for each queue
  std::array<List<T>, kAside + 1> queues_;
};

}  // namespace kvpool::core
