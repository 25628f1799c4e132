#pragma once

#include <optional>
#include <utility>

#include "core/base/zeroed.h"
#include "core/pools/idle_runs.h"
#include "core/pools/pool.h"

namespace kvpool::core {

// Units that entered or left the prefix cache, or their copies that entered or left its host tier.
struct Change {
  bool cached;
  size_t column;  // their pool's place in the cache
  int64_t start;  // their place in the sequence
  std::vector<Unit> units;
  std::vector<Extent> on_host = {};
};

// Counts the units that have more than one holder, or may have: those that were forked or cached. A
// unit that never was is not looked at here, and a pool that never shares allocates nothing.
//
// A run is held while a lease has it, else draining while a pin keeps it, else cached and *idle* if
// it has an entry, and else free. A range of units that is passed in starts where a run does. If it
// ends inside one, that is split. What is returned are the units that became free.
class Sharing {
 public:
  Sharing(Stock& stock, IdleRuns& idle) : stock_(stock), idle_(idle) {}

  // Makes the one large allocation now, and not when units are first shared.
  void prepare();
  // These belong to one lease, at `start`, and begin to be counted: as a new run, or as more of one
  // that only this lease has.
  void begin(Units units, int64_t start, Run* onto);
  void hold(Units units);
  Units drop(Units units);
  void begin_draining(Units units);
  Units end_draining(Units units);

  Run& run_at(Unit first) const { return *heads_[first]; }
  // Leaves it the units before `position`, and returns a run of the rest.
  Run& split(Run& run, int64_t position);
  Units uncache(Run& run);

  // Of a cached run, the last `count` units have just been cached, or are about to be evicted.
  void note(bool cached, const Run& run, int64_t count) {
    if (!changes) return;
    Units units = run.units().last(count);
    changes->push_back(
        {cached, run.entry->column, run.end() - count, {units.begin(), units.end()}});
  }

  std::optional<std::vector<Change>> changes;  // once somebody has asked for them

 private:
  template <class Visit>
  void each_run(Units units, Visit visit);
  template <class IsUnused>
  Units settle(Units units, IsUnused became_unused);
  void free(Run& run);
  void join_to_earlier(Run& run);

  Stock& stock_;
  IdleRuns& idle_;
  Zeroed<Run*> heads_;  // by unit, and right only for the first of a run
  std::vector<Unit> freed_;
};

}  // namespace kvpool::core
