#pragma once

#include <utility>

#include "core/pools/eviction_order.h"
#include "core/pools/run.h"

namespace kvpool::core {

// The cached runs that nobody holds. It turns what happens to their counts into what an order of
// eviction is told: a page that was used has also used the pages that it needs.
class IdleRuns {
 public:
  // Call `added_all` after those that one lease or drain has let go of, which come in order.
  void add(Run& run) {
    order_.enter(run);
    if (run.entry->reach != Reach::all) return;
    // A sequence may have been cached piecemeal, under ids that part.
    if (deepest_ && earlier(run) != deepest_) touch(*deepest_);
    deepest_ = &run;
  }
  void added_all() {
    if (deepest_) touch(*std::exchange(deepest_, nullptr));
  }
  void remove(Run& run) { order_.leave(run); }

  // Full attention goes from its end, and a window from its start.
  void split(Run& run, Run& rest) {
    run.entry->reach == Reach::all ? order_.enter_before(run, rest) : order_.enter_after(run, rest);
  }

  // A cached run was of use. Those of it and before it that are held stay as they are.
  void touch(Run& last) {
    for (Run* run = &last; run; run = last.entry->reach == Reach::all ? earlier(*run) : nullptr) {
      if (run->unused()) order_.use(*run);
    }
  }

  const EvictionOrder<Run>& order() const { return order_; }

 private:
  EvictionOrder<Run> order_;
  Run* deepest_ = nullptr;
};

}  // namespace kvpool::core
