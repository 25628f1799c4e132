#include "strict/pool_watch.h"

namespace kvpool::strict {
namespace {

std::shared_ptr<const Trail> trail_of(const core::Lease& lease, core::Site acquired,
                                      core::Site then) {
  return std::make_shared<Trail>(Trail{lease.owner, acquired, then, lease.fate()});
}

// How many of the first `tokens` lie in a page.
int32_t in_page(int64_t tokens, int64_t page, int64_t page_size) {
  return int32_t(std::clamp<int64_t>(tokens - page * page_size, 0, page_size));
}

}  // namespace

PoolWatch::PoolWatch(core::UnitPool& pool, const backends::PoolMemory& memory, Prober& prober,
                     DamageLog& damage, bool wants_writes)
    : pool(pool),
      prober(prober),
      memory_(memory),
      damage_(damage),
      blank_(pool.kind == core::Kind::kv ? kUnwritten : 0),
      wants_writes_(wants_writes),
      shadows_(pool.stock.capacity + 1, {std::make_shared<Trail>()}) {
  memory.fill(1, pool.stock.capacity, kPoison);
}

void PoolWatch::wake() { memory_.fill(1, pool.stock.capacity, kPoison); }

void PoolWatch::taken(const core::Lease& lease, int64_t count, core::Site site) {
  auto trail = trail_of(lease, site, site);
  for (core::Unit unit : lease.pages().range(lease.pages().size() - count, lease.pages().size())) {
    ask(Question::poison, unit, 0, pool.page_size, blank_);
    Shadow& shadow = shadows_[unit];
    shadow = {trail, shadow.sum, 0, pool.kind == core::Kind::state, false};
  }
  flush();
}

void PoolWatch::freed(core::Units units, core::Parting parting) {
  auto [last, fate, site] = parting;
  std::shared_ptr<const Trail> trail, before;
  if (last) trail = std::make_shared<Trail>(Trail{last->owner, last->acquired, site, fate});
  for (core::Unit unit : units) {
    Shadow& shadow = shadows_[unit];
    // A last look, or a victim that ends before its turn comes would never be named.
    ask(Question::sum, unit, 0, shadow.sealed, kPoison);
    ask(Question::none, unit, shadow.sealed, shadow.room, kPoison);
    ask(Question::blank, unit, shadow.room, pool.page_size, kPoison);
    if (!last && shadow.trail != before) {
      Trail evicted = *(before = shadow.trail);
      evicted.evicted = true;
      trail = std::make_shared<Trail>(evicted);
    }
    shadow = {trail, shadow.sum, 0, 0, true};
  }
  flush();
}

void PoolWatch::grown(const core::Lease& seq, core::Site site) {
  if (seq.kind == core::Kind::state) {
    // A transfer's bytes come before the tokens that they stand for.
    if (!core::filling_hold(seq)) verify_state(seq, "extended", site);
    shadows_[seq.slot()].stamp = nullptr;
    return;
  }
  // The room never shrinks: a write that truncation abandoned is no fault.
  for (int64_t page = seq.pages().size() - 1; page >= seq.pages().first(); --page) {
    int32_t& room = shadows_[seq.pages()[page]].room;
    if (room == pool.page_size) break;
    room = std::max(room, in_page(seq.tokens(), page, pool.page_size));
  }
}

void PoolWatch::committed(const core::Lease& lease, int64_t before, core::Site site) {
  if (lease.kind == core::Kind::kv) return seal(lease, before, /*was_computed=*/true, site);
  // A capture was stamped as it was made.
  if (lease.committed() == lease.tokens() && !lease.progress().is_capture) stamp(lease, site);
}

void PoolWatch::seal(const core::Lease& seq, int64_t before, bool was_computed, core::Site site) {
  auto trail = trail_of(seq, seq.acquired, site);
  int64_t pages = pool.pages_for(seq.committed());
  for (int64_t page = std::max(seq.pages().first(), pool.whole_pages(before)); page < pages;
       ++page) {
    Shadow& shadow = shadows_[seq.pages()[page]];
    int32_t sealed = in_page(seq.committed(), page, pool.page_size);
    ask(Question::seal, seq.pages()[page], shadow.sealed, sealed);
    shadow.trail = trail;
    if (Asked* asked = was_computed
                           ? ask(Question::written, seq.pages()[page], shadow.sealed, sealed)
                           : nullptr) {
      asked->page = page;
    }
    shadow.sealed = sealed;
  }
}

void PoolWatch::copied(const core::Lease& lease, std::shared_ptr<Stamp> inherited,
                       core::Site site) {
  if (lease.pages().own().empty()) return;
  core::Unit last = lease.pages().back();
  if (lease.kind == core::Kind::state) {
    shadows_[last].stamp = std::move(inherited);
    if (lease.tokens() > lease.committed()) stamp(lease, site);
  } else {
    grown(lease, site);
    // The copy was of whole pages, and brought along whatever lay past the end.
    ask(Question::none, last, shadows_[last].room, pool.page_size, blank_);
    seal(lease, lease.pages().shared() * pool.page_size, /*was_computed=*/false, site);
  }
  flush();
}

void PoolWatch::loaded(const core::Lease& lease, core::Site site) {
  copied(lease, nullptr, site);
  if (lease.kind == core::Kind::state) stamp(lease, site), flush();
}

void PoolWatch::stamp(const core::Lease& state, core::Site site) {
  shadows_[state.slot()].stamp = std::make_shared<Stamp>(Trail{state.owner, state.acquired, site});
  ask(Question::stamp, state.slot(), 0, 1);
}

void PoolWatch::verify_state(const core::Lease& state, const char* use, core::Site site) {
  if (!stamp_of(state.slot())) return;
  Asked* asked = ask(Question::unmoved, state.slot(), 0, 1);
  asked->trail = trail_of(state, state.acquired, site);
  asked->use = use;
}

void PoolWatch::checkpointed(const core::Lease& state, bool is_checkpoint, core::Site site) {
  Shadow& shadow = shadows_[state.slot()];
  if (is_checkpoint) verify_state(state, "cached", site);
  ask(is_checkpoint ? Question::seal : Question::sum, state.slot(), 0, 1);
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
  ask(Question::blank, unit, shadow.room, pool.page_size, blank_);
  return (pool.page_size - shadow.room + shadow.sealed) * memory_.token_bytes();
}

void PoolWatch::verify_all() {
  for (core::Unit unit = 1; unit <= pool.stock.capacity; ++unit) verify(unit);
  flush();
  prober.collect(/*wait=*/true);
}

// Returns the question as it was noted, until the next one, or null if its range is empty.
PoolWatch::Asked* PoolWatch::ask(Question question, core::Unit unit, int64_t from, int64_t to,
                                 std::optional<uint8_t> then) {
  using Read = kernels::Reading::Read;
  if (from >= to) return nullptr;
  if (probes_.size() == Prober::kMostProbes) flush();
  Read read = question == Question::none      ? Read::nothing
              : question == Question::written ? (wants_writes_ ? Read::blanks : Read::lone_blanks)
              : question >= Question::seal    ? Read::checksum
                                              : Read::differences;
  uint8_t expected = question == Question::poison ? kPoison : blank_;
  probes_.push_back({nullptr, unit, int32_t(from), int32_t(to), read, expected, then.has_value(),
                     then.value_or(expected)});
  return &asked_.emplace_back(question, unit, from == 0, shadows_[unit].trail, stamp_of(unit));
}

void PoolWatch::flush() {
  if (probes_.empty()) return;
  std::vector<kernels::Reading> probes = std::exchange(probes_, {});
  prober.run(&memory_, nullptr, probes, [this, asked = std::exchange(asked_, {})](auto results) {
    for (size_t i = 0; i < asked.size(); ++i) answer(asked[i], results[i]);
  });
}

void PoolWatch::answer(const Asked& asked, uint64_t result) {
  Shadow& shadow = shadows_[asked.unit];
  auto found = [&](Damage damage) {
    damage_.add(damage, pool, asked.unit, *asked.trail,
                asked.trail == shadow.trail && !shadow.free);
  };
  switch (asked.question) {
    case Question::none:
      break;
    case Question::poison:
      if (result) found(Damage::after_release);
      break;
    case Question::blank:
      if (result) found(Damage::past_the_end);
      break;
    case Question::written:
      if (!result) break;
      damage_.add_unwritten(pool, asked.unit, asked.page * pool.page_size + (~result >> 32),
                            uint32_t(~result), *asked.trail);
      break;
    case Question::seal:
      shadow.sum = result + (asked.from_start ? 0 : shadow.sum);
      break;
    case Question::stamp:
      asked.stamp->sum = result;
      break;
    case Question::unmoved:
      if (asked.stamp->sum == result || std::exchange(asked.stamp->reported, true)) break;
      damage_.add_moved_state(pool, asked.unit, *asked.stamp, asked.use, *asked.trail);
      break;
    case Question::sum:
      if (std::exchange(shadow.sum, result) == result) break;
      found(pool.kind == core::Kind::kv ? Damage::committed : Damage::checkpoint);
  }
}

}  // namespace kvpool::strict
