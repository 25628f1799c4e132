#include "memcheck/pool_watch.h"

namespace kvpool::memcheck {
namespace {

std::shared_ptr<const Trail> trail_of(const core::Lease& lease, core::Site acquired,
                                      core::Site then) {
  return std::make_shared<Trail>(Trail{lease.owner, acquired, then, lease.fate});
}

// How many of the first `tokens` lie in a page.
int32_t in_page(int64_t tokens, int64_t page, int64_t page_size) {
  return int32_t(std::clamp<int64_t>(tokens - page * page_size, 0, page_size));
}

}  // namespace

PoolWatch::PoolWatch(core::UnitPool& pool, const backends::PoolMemory& memory, Prober& prober,
                     Findings& findings)
    : pool(pool),
      prober(prober),
      memory_(memory),
      findings_(findings),
      shadows_(pool.capacity + 1, {std::make_shared<Trail>()}) {
  memory.fill(1, pool.capacity, kPoison);
}

void PoolWatch::taken(const core::Lease& lease, int64_t count, core::Site site) {
  auto trail = trail_of(lease, site, site);
  for (core::Unit unit : lease.range(lease.size() - count, lease.size())) {
    ask(Question::poison, unit, 0, pool.page_size, 0);
    Shadow& shadow = shadows_[unit];
    shadow = {trail, shadow.sum, 0, pool.kind == core::Kind::state, false};
  }
  flush();
}

void PoolWatch::freed(core::Units units, const core::Lease* last, core::Site site) {
  std::shared_ptr<const Trail> trail = last ? trail_of(*last, last->acquired, site) : nullptr,
                               before;
  for (core::Unit unit : units) {
    Shadow& shadow = shadows_[unit];
    // A last look, or a victim that ends before its turn comes would never be named.
    ask(Question::sum, unit, 0, shadow.sealed, kPoison);
    ask(Question::none, unit, shadow.sealed, shadow.room, kPoison);
    ask(Question::zeros, unit, shadow.room, pool.page_size, kPoison);
    if (!last && shadow.trail != before) {
      Trail evicted = *(before = shadow.trail);
      evicted.evicted = true;
      trail = std::make_shared<Trail>(evicted);
    }
    shadow = {trail, shadow.sum, 0, 0, true};
  }
  flush();
}

void PoolWatch::grown(const core::Lease& seq) {
  // The room never shrinks: a write that truncation abandoned is no fault.
  for (int64_t page = seq.size() - 1; page >= seq.first; --page) {
    int32_t& room = shadows_[seq.units[page]].room;
    if (room == pool.page_size) break;
    room = std::max(room, in_page(seq.tokens, page, pool.page_size));
  }
}

void PoolWatch::committed(const core::Lease& seq, int64_t before, core::Site site) {
  auto trail = trail_of(seq, seq.acquired, site);
  int64_t pages = pool.pages_for(seq.committed);
  for (int64_t page = std::max(seq.first, pool.whole_pages(before)); page < pages; ++page) {
    Shadow& shadow = shadows_[seq.units[page]];
    int32_t sealed = in_page(seq.committed, page, pool.page_size);
    ask(Question::seal, seq.units[page], shadow.sealed, sealed);
    shadow.sealed = sealed;
    shadow.trail = trail;
  }
}

void PoolWatch::copied(const core::Lease& seq, core::Site site) {
  int64_t own = std::max(seq.first, seq.shared);
  if (own == seq.size()) return;
  grown(seq);
  // The copy was of whole pages, and brought along whatever lay past the end.
  ask(Question::none, seq.units.back(), shadows_[seq.units.back()].room, pool.page_size, 0);
  committed(seq, own * pool.page_size, site);
  flush();
}

void PoolWatch::checkpointed(const core::Lease& state, bool is_checkpoint, core::Site site) {
  Shadow& shadow = shadows_[state.units[0]];
  ask(is_checkpoint ? Question::seal : Question::sum, state.units[0], 0, 1);
  shadow.sealed = is_checkpoint;
  shadow.trail = trail_of(state, state.acquired, site);
  flush();
}

int64_t PoolWatch::verify(core::Unit unit) {
  const Shadow& shadow = shadows_[unit];
  // Each probe also mends what it finds, so that damage is reported once.
  if (shadow.free) {
    ask(Question::poison, unit, 0, pool.page_size, kPoison);
    return pool.unit_bytes;
  }
  ask(Question::sum, unit, 0, shadow.sealed);
  ask(Question::zeros, unit, shadow.room, pool.page_size, 0);
  return (pool.page_size - shadow.room + shadow.sealed) * memory_.token_bytes();
}

void PoolWatch::ask(Question question, core::Unit unit, int64_t from, int64_t to,
                    std::optional<uint8_t> then) {
  using Read = kernels::Probe::Read;
  if (from >= to) return;
  Read read = question == Question::none   ? Read::nothing
              : question >= Question::seal ? Read::checksum
                                           : Read::differences;
  uint8_t expected = question == Question::poison ? kPoison : 0;
  probes_.push_back({nullptr, unit, int32_t(from), int32_t(to), read, expected, then.has_value(),
                     then.value_or(expected)});
  // A seal from the unit's start begins its sum anew.
  if (question == Question::seal && from == 0) question = Question::first_seal;
  asked_.push_back({question, unit, shadows_[unit].trail});
  if (probes_.size() == Prober::kMostProbes) flush();
}

void PoolWatch::flush() {
  if (probes_.empty()) return;
  std::vector<kernels::Probe> probes = std::exchange(probes_, {});
  prober.run(&memory_, nullptr, probes, [this, asked = std::exchange(asked_, {})](auto results) {
    for (size_t i = 0; i < asked.size(); ++i) answer(asked[i], results[i]);
  });
}

void PoolWatch::answer(const Asked& asked, uint64_t result) {
  Shadow& shadow = shadows_[asked.unit];
  auto found = [&](Damage damage) {
    findings_.add(damage, pool, asked.unit, *asked.trail,
                  asked.trail == shadow.trail && !shadow.free);
  };
  switch (asked.question) {
    case Question::none:
      break;
    case Question::poison:
      if (result) found(Damage::after_release);
      break;
    case Question::zeros:
      if (result) found(Damage::past_the_end);
      break;
    case Question::first_seal:
      shadow.sum = result;
      break;
    case Question::seal:
      shadow.sum += result;
      break;
    case Question::sum:
      if (std::exchange(shadow.sum, result) == result) break;
      found(pool.kind == core::Kind::kv ? Damage::committed : Damage::checkpoint);
  }
}

}  // namespace kvpool::memcheck
