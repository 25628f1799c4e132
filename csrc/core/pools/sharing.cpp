#include "core/pools/sharing.h"

namespace kvpool::core {

void Sharing::prepare() {
  if (!heads_) heads_ = zeroed<Run*>(stock_.capacity + 1);
}

void Sharing::begin(Units units, int64_t start, Run* onto) {
  prepare();
  std::unique_ptr<Run> fresh(onto ? nullptr : new Run{start, 0, 1, 0, nullptr, 0, {}});
  Run& run = onto ? *onto : *fresh;
  // A window's run grows at one end as it shrinks at the other.
  if (std::ssize(run.buffer) > 2 * run.length)
    run.buffer.erase(run.buffer.begin(), run.buffer.end() - run.length);
  run.buffer.insert(run.buffer.end(), units.begin(), units.end());
  run.length += std::ssize(units);
  if (fresh) heads_[units[0]] = fresh.release();
}

template <class Visit>
void Sharing::each_run(Units units, Visit visit) {
  while (!units.empty()) {
    Run& run = run_at(units[0]);
    if (run.length > std::ssize(units)) split(run, run.start + std::ssize(units));
    units = units.subspan(run.length);
    visit(run);
  }
}

void Sharing::hold(Units units) {
  each_run(units, [this](Run& run) {
    if (run.holders++) return;
    (run.drains ? stock_.draining : stock_.cached) -= run.length;
    if (!run.drains) idle_.remove(run);
  });
}

Units Sharing::drop(Units units) {
  return settle(units, [this](Run& run) {
    if (--run.holders) return false;
    if (run.drains) stock_.draining += run.length;
    return !run.drains;
  });
}

void Sharing::begin_draining(Units units) {
  each_run(units, [this](Run& run) {
    ++run.drains;
    if (--run.holders == 0) stock_.draining += run.length;
  });
}

Units Sharing::end_draining(Units units) {
  return settle(units, [this](Run& run) {
    if (--run.drains || run.holders) return false;
    stock_.draining -= run.length;
    return true;
  });
}

template <class IsUnused>
Units Sharing::settle(Units units, IsUnused became_unused) {
  freed_.clear();
  each_run(units, [&](Run& run) {
    if (!became_unused(run)) return;
    if (!run.entry) return free(run);
    stock_.cached += run.length;
    idle_.add(run);
    if (run.entry->reach == Reach::window) join_to_earlier(run);
  });
  idle_.added_all();
  return freed_;
}

// Or a sliding window would leave a run for each page behind it.
void Sharing::join_to_earlier(Run& run) {
  Run* before = run.before;
  if (!before || !before->unused() || before->end() != run.start) return;
  begin(run.units(), run.start, before);
  before->copy = std::max(before->copy, run.copy);
  if (run.arrival.before_pass >= before->arrival.before_pass) before->arrival.join(run.arrival);
  before->mirrored(run.start, run.mirrored_to);
  before->stamp.visit = run.stamp.visit;
  idle_.touch(*before);
  idle_.remove(run);
  run.entry->runs.remove(run);
  delete &run;
}

Run& Sharing::split(Run& run, int64_t position) {
  int64_t kept = position - run.start;
  std::unique_ptr<Run> made(
      new Run{position, run.length - kept, run.holders, run.drains, run.entry, run.copy, {}});
  made->arrival = run.arrival;
  made->stamp.visit = run.stamp.visit;
  made->mirrored_to = run.mirrored_to;
  // The shorter part is the one that is copied.
  Units moved = kept < made->length ? run.units().first(kept) : run.units().subspan(kept);
  made->buffer.assign(moved.begin(), moved.end());
  if (kept < made->length) {
    run.buffer.swap(made->buffer);
  } else {
    run.buffer.resize(run.buffer.size() - made->length);
  }
  run.length = kept;
  run.mirrored_to = std::min(run.mirrored_to, position);
  Run& rest = *made.release();
  heads_[rest.units()[0]] = &rest;
  if (run.entry) run.entry->runs.insert_after(&run, rest);
  if (run.unused()) idle_.split(run, rest);
  return rest;
}

Units Sharing::uncache(Run& run) {
  freed_.clear();
  note(false, run, run.length);
  if (run.unused()) idle_.remove(run);
  std::exchange(run.entry, nullptr)->runs.remove(run);
  if (!run.unused()) return {};
  stock_.cached -= run.length;
  free(run);
  return freed_;
}

void Sharing::free(Run& run) {
  freed_.insert(freed_.end(), run.units().begin(), run.units().end());
  delete &run;
}

}  // namespace kvpool::core
