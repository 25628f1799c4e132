#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/base/types.h"

namespace kvpool::core {

// A sequence's pages in order, or one slot. It has three parts, of which any may be empty:
//
//   0 ......... first ......... shared ......... size
//   given up,    counted by      its own
//   and all 0    Sharing
class PageList {
 public:
  int64_t size() const { return size_; }
  int64_t first() const { return first_; }
  int64_t shared() const { return shared_; }
  int64_t count() const { return size_ - first_; }
  uint64_t cuts() const { return cuts_; }  // how often pages were taken off its end

  Unit operator[](int64_t i) const { return units_[i]; }
  Unit back() const { return units_[size_ - 1]; }
  Units range(int64_t from, int64_t to) const { return {units_.get() + from, size_t(to - from)}; }
  Units all() const { return range(0, size_); }
  Units held() const { return range(first_, size_); }
  Units own() const { return range(shared_, size_); }

  PageList slice(int64_t from, int64_t to) const {
    PageList part;
    part.reallocate(to - from);
    part.append(range(from, to));
    part.shared_ = std::clamp(shared(), from, to) - from;
    return part;
  }

  // Only these two allocate. They come before the books change, which then cannot fail halfway.
  void reserve_about(int64_t pages) {
    // A short sequence must not sit on a long one's buffer.
    if (capacity_ < pages || capacity_ > 2 * pages + 16) [[unlikely]]
      reallocate(std::min(pages + pages / 16, kMaxUnits));  // or its first new page would copy it
  }
  void reserve(int64_t pages) { reallocate(std::min(pages + pages / 2 + 4, kMaxUnits)); }
  int64_t capacity() const { return capacity_; }
  int64_t spare() const { return capacity_ - size_; }

  // It has room for them.
  void append(Unit unit) { units_[size_++] = unit; }
  void append(Units units) { copy_ids(units, units_.get() + size_), size_ += units.size(); }
  void share_to(int64_t page) { shared_ = page; }
  void skip_to(int64_t page) {
    std::fill(units_.get() + first_, units_.get() + page, 0);
    size_ = std::max(page, size());
    shared_ = std::max(shared_, first_ = int32_t(page));
  }
  void cut(int64_t pages) { size_ = pages, ++cuts_; }
  void clear() { size_ = first_ = shared_ = 0; }

 private:
  [[gnu::noinline]] void reallocate(int64_t capacity) {
    auto units = std::make_unique_for_overwrite<Unit[]>(capacity);
    copy_ids(all(), units.get());
    units_ = std::move(units);
    capacity_ = capacity;
  }

  std::unique_ptr<Unit[]> units_;
  int32_t size_ = 0, capacity_ = 0, first_ = 0, shared_ = 0;
  uint64_t cuts_ = 0;
};

}  // namespace kvpool::core
