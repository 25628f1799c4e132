#pragma once

#include <utility>

#include "core/pools/run.h"

namespace kvpool::core {

// The cached runs that nobody holds. It turns what happens to their counts into what an order of
// eviction is told: a page that was used has also used the pages that it needs.
class IdleRuns {
 public:
  // Call `added_all` after those that one lease or drain has let go of, which come in order.
  void add(Run& run) {
    enter(run);
    if (run.entry->reach != Reach::all) return;
    // A sequence may have been cached piecemeal, under ids that part.
    if (deepest_ && earlier(run) != deepest_) touch(*deepest_);
    deepest_ = &run;
  }
  void added_all() {
    if (deepest_) touch(*std::exchange(deepest_, nullptr));
  }
  // While it is still in its entry.
  void remove(Run& run) {
    order.leave(run);
    if (!order.has_any_aside()) return;
    if (Run* before = earlier(run); before && before->unused()) order.reconsider(*before);
  }

  // Full attention goes from its end, and a window from its start.
  void split(Run& run, Run& rest) {
    order.enter_beside(run, rest, rest.length * run.entry->tokens, run.entry->reach == Reach::all);
  }

  // A cached run was of use. Those of it and before it that are held stay as they are.
  void touch(Run& last) {
    for (Run* run = &last; run; run = last.entry->reach == Reach::all ? earlier(*run) : nullptr) {
      if (run->unused()) order.leave(*run), enter(*run);
    }
  }

  EvictionOrder<Run> order;

 private:
  void enter(Run& run) { order.enter(run, run.length * run.entry->tokens, run.length); }

  Run* deepest_ = nullptr;
};

}  // namespace kvpool::core
