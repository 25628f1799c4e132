#pragma once

#include <vector>

#include "core/pools/pin.h"

namespace kvpool::strict {

struct Entry {
  const char* what;
  core::Ref<core::Owner> owner;  // null for a pin on several
  const core::Pool* pool;        // null for a pin, or an owner's end
  int64_t amount;
  std::string label;  // a pin's
  core::Site site;
  int64_t time;
};

// The latest events, for the report.
class EventRing {
 public:
  void add(Entry event) {
    if (events_.size() < kSize) return events_.push_back(std::move(event));
    events_[oldest_] = std::move(event);
    oldest_ = (oldest_ + 1) % kSize;
  }

  // Oldest first; with `owner`, only that one's.
  std::vector<Entry> events(const core::Owner* owner = nullptr) const {
    std::vector<Entry> out;
    for (size_t i = 0; i < events_.size(); ++i) {
      const Entry& event = events_[(oldest_ + i) % events_.size()];
      if (!owner || event.owner.get() == owner) out.push_back(event);
    }
    return out;
  }

 private:
  static constexpr size_t kSize = 4096;

  std::vector<Entry> events_;
  size_t oldest_ = 0;
};

}  // namespace kvpool::strict
