#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "core/pools/page_list.h"

namespace kvpool::core {

// The free units, as a ring that is taken from at its head. Freed units return to the head, where
// they are still warm, or with `reuse_last` to the tail, so that a late write meets poison.
class FreeList {
 public:
  // `size` is the pool's count of free units, which this keeps. At first they all are.
  FreeList(int64_t& size, bool reuse_last)
      : ring_(size), capacity_(size), size_(size), reuse_last_(reuse_last) {
    std::iota(ring_.begin(), ring_.end(), 1);
  }

  Unit operator[](int64_t i) const { return ring_[(head_ + i) % capacity_]; }

  // `out` has room for them.
  void take(int64_t count, PageList& out) {
    if (head_ + count > capacity_) [[unlikely]] {
      count -= take_to_end(out);
    }
    const Unit* from = ring_.data() + head_;
    if (count == 1) {
      out.append(*from);
    } else {
      out.append({from, size_t(count)});
    }
    head_ += count;
    size_ -= count;
  }

  // For a whole batch, and valid until the next `give`. Not with `reuse_last`, which alone wraps.
  Units take_in_place(int64_t count) {
    size_ -= count;
    return {ring_.data() + std::exchange(head_, head_ + count), size_t(count)};
  }

  void give(Units units) {
    if (reuse_last_) [[unlikely]] {
      return give_last(units);
    }
    head_ -= int64_t(units.size());
    size_ += int64_t(units.size());
    if (units.size() == 1) {
      ring_[head_] = units[0];
    } else {
      copy_ids(units, ring_.data() + head_);
    }
  }

  // Undoes the latest `take`.
  void put_back(Units units) {
    for (size_t i = units.size(); i--; ++size_) {
      head_ = (head_ ? head_ : capacity_) - 1;
      ring_[head_] = units[i];
    }
  }

 private:
  [[gnu::noinline]] int64_t take_to_end(PageList& out) {
    int64_t count = capacity_ - head_;
    out.append(Units(ring_).subspan(head_));
    head_ = 0;
    size_ -= count;
    return count;
  }

  [[gnu::noinline]] void give_last(Units units) {
    for (Unit unit : units) ring_[(head_ + size_++) % capacity_] = unit;
  }

  std::vector<Unit> ring_;
  int64_t capacity_, &size_, head_ = 0;
  bool reuse_last_;
};

}  // namespace kvpool::core
