// Growing, committing and cutting sequences.
#include "core/ledger/sequence.h"

#include "core/ledger/ledger.h"

namespace kvpool::core {
namespace {

constexpr int64_t kMostLocations = int64_t{1} << 30;  // as many as page tables take

// The pages that `seq` lacks for `more` tokens.
int64_t pages_lacking(const Lease& seq, int64_t more) {
  const UnitPool& pool = units_of(seq);
  int64_t beyond = seq.tokens() + more - seq.pages().size() * pool.page_size;
  return beyond > 0 && seq.kind == Kind::kv ? pool.pages_for(beyond) : 0;
}

void require_tokens(const Lease& lease) {
  if (lease.kind != Kind::state) require_kind(lease, Kind::kv);
}

void require_room_in_state(const Lease& state, int64_t tokens) {
  require_count("a state's tokens", tokens);
  if (state.pages().shared() && tokens > state.tokens()) [[unlikely]] {
    bad_argument(
        "the ", describe(state), " is a checkpoint that others read, and cannot change: ",
        "allocate a new state for the pass to write, and extend that by all of the tokens");
  }
}

void require_sequence(const Lease& seq, const char* use, Site site) {
  require_kind(seq, Kind::kv);
  require_live(seq, use, site);
}

// A result that arrives after its request has ended has nothing left to commit.
bool is_late(const Lease& lease) {
  return lease.fate() == Fate::released || lease.fate() == Fate::retired;
}

[[noreturn, gnu::cold, gnu::noinline]] void committed_too_many(const Lease& seq, int64_t more) {
  if (seq.kind == Kind::state) {
    bad_argument("cannot commit ", counted(more, "more token"), ": the ", describe(seq),
                 seq.progress().is_capture ? " was captured after " : " was extended by ",
                 seq.tokens(), ", and ", seq.committed(), " are committed",
                 seq.progress().is_capture ? "" : "; extend a state before each pass");
  }
  bad_argument("cannot commit ", counted(more, "more token"), ": the ", describe(seq),
               " have room for ", seq.tokens(), ", and ", seq.committed(), " are committed");
}

void require_range(const char* of, int64_t start, int64_t stop, int64_t limit) {
  if (start < 0 || start > stop || stop > limit) {
    bad_argument("the range must lie in ", of, " 0 to ", limit, ", got ", start, " to ", stop);
  }
}

}  // namespace

Units committed_pages(const Lease& seq, int64_t start, std::optional<int64_t> stop, Site site) {
  require_sequence(seq, "sent", site);
  int64_t end = stop.value_or(std::max(seq.committed(), start));
  if (end > seq.committed()) not_committed(seq, end, "sent", site);
  require_range("tokens", start, end, seq.committed());
  if (start == end) return {};
  return seq.pages().range(units_of(seq).whole_pages(start), units_of(seq).pages_for(end));
}

Units page_range(const Lease& seq, int64_t start, std::optional<int64_t> stop, Site site) {
  require_sequence(seq, "read", site);
  int64_t end = stop.value_or(seq.pages().size());
  require_range("pages", start, end, seq.pages().size());
  return seq.pages().range(start, end);
}

std::vector<int64_t> locations(const Lease& seq, int64_t start, std::optional<int64_t> stop,
                               Site site) {
  require_sequence(seq, "read", site);
  int64_t end = stop.value_or(seq.tokens()), page_size = units_of(seq).page_size;
  require_range("tokens", start, end, seq.tokens());
  if (end - start > kMostLocations) {
    bad_argument("one call gives 2**30 locations at most, got the range ", start, " to ", end);
  }
  std::vector<int64_t> out(end - start);
  int64_t page = start / page_size, offset = start % page_size;
  for (int64_t& location : out) {
    location = seq.pages()[page] * page_size + offset;
    if (++offset == page_size) offset = 0, ++page;
  }
  return out;
}

UnitPool* Ledger::plain_pool(std::span<Lease* const> seqs) {
  if (seqs.empty() || seqs[0]->kind != Kind::kv || seqs[0]->pool->ledger != this) return nullptr;
  UnitPool* pool = &units_of(*seqs[0]);
  if (seqs.size() == 1) return seqs[0]->live() ? pool : nullptr;
  if (plain_.is(seqs)) return pool;
  const uint64_t batch = begin_batch();
  for (Lease* seq : seqs) {
    if (seq->pool != pool || !seq->live() || std::exchange(seq->batch_, batch) == batch)
      return nullptr;
  }
  plain_.keep(seqs);
  return pool;
}

// A decode step's batch is plain, and unwatched. These two do what the general calls would, or else
// nothing.
[[gnu::noinline]] bool Ledger::extend_plainly(UnitPool& pool, std::span<Lease* const> seqs,
                                              auto tokens, auto lacking) {
  const int64_t available = pool.stock.available();
  int64_t left = available;
  for (size_t i = 0; i < seqs.size(); ++i) {
    Lease& seq = *seqs[i];
    if (uint64_t(tokens[i]) > kMaxCount) return false;
    int64_t pages = lacking(seq, tokens[i]);
    if ((left -= pages) < 0) return false;
    if (pages > seq.pages_.spare()) [[unlikely]]
      seq.pages_.reserve(seq.pages_.size() + pages);
  }
  admission.admit(pool, available - left);
  const Unit* free = pool.free.take_in_place(available - left).data();
  Digest digest = digest_;
  for (size_t i = 0; i < seqs.size(); ++i) {
    Lease& seq = *seqs[i];
    int64_t more = tokens[i], pages = lacking(seq, more);
    seq.progress_.tokens += more;
    if (pages) {
      digest.mix(free[pages - 1]);
      pages == 1 ? seq.pages_.append(*free) : seq.pages_.append({free, size_t(pages)});
      free += pages;
    }
    digest.mix(seq.serial << 24 ^ more);
  }
  digest_ = digest;
  for (size_t i = 0; pool.blocks && i < seqs.size(); ++i) {
    if (tokens[i]) seqs[i]->progress_.grown_in = pool.blocks->step;
  }
  return true;
}

[[gnu::noinline]] bool Ledger::commit_plainly(std::span<Lease* const> seqs, auto tokens) {
  for (size_t i = 0; i < seqs.size(); ++i) {
    Progress& progress = seqs[i]->progress_;
    if (uint64_t(tokens[i]) > uint64_t(progress.tokens - progress.committed)) [[unlikely]] {
      while (i--) seqs[i]->progress_.committed -= tokens[i];
      return false;
    }
    progress.committed += tokens[i];
  }
  return true;
}

bool Ledger::extend(std::span<Lease* const> seqs, Counts tokens, Site site) {
  report_dropped();
  require_awake();
  UnitPool* pool = watcher || reuse_last ? nullptr : plain_pool(seqs);
  auto plainly = [&](auto each) {
    if (pool->page_size == 1)
      return extend_plainly(*pool, seqs, each, [](const Lease&, int64_t more) { return more; });
    auto lacking = [pool, size = pool->page_size](const Lease& seq, int64_t more) -> int64_t {
      int64_t room = seq.pages().size() * size - seq.tokens();
      if (more == 1) return room == 0;
      return more <= room ? 0 : pool->pages_for(more - room);
    };
    return extend_plainly(*pool, seqs, each, lacking);
  };
  return (pool && !pool->window && tokens.visit(plainly)) || extend_any(seqs, tokens, site);
}

void Ledger::commit(std::span<Lease* const> leases, Counts tokens, Site site) {
  auto plainly = [&](auto each) { return commit_plainly(leases, each); };
  if (watcher || !plain_pool(leases) || !tokens.visit(plainly)) commit_any(leases, tokens, site);
}

bool Ledger::extend_any(std::span<Lease* const> seqs, Counts tokens, Site site) {
  uint64_t batch = begin_batch();
  admission.begin();
  bool windows = false;
  for (size_t i = 0; i < seqs.size(); ++i) {
    Lease& seq = *seqs[i];
    require_once(seq, batch);
    require_tokens(seq);
    require_live(seq, "extended", site);
    require_count("n", tokens[i]);
    if (seq.kind == Kind::state) require_room_in_state(seq, seq.tokens() + tokens[i]);
    windows |= units_of(seq).window != 0;
    if (int64_t pages = pages_lacking(seq, tokens[i])) {
      admission.want(*seq.pool, pages);
      int64_t size = seq.pages_.size() + pages;
      if (size <= seq.pages_.capacity() || pages > seq.pool->stock.capacity) continue;
      units_of(seq).require_span(size);
      seq.pages_.reserve(size);
    }
  }
  if (!admission.fits() && !fits_after_sliding(seqs, tokens)) return false;

  for (size_t i = 0; windows && i < seqs.size(); ++i) {
    if (tokens[i]) slide(*seqs[i], units_of(*seqs[i]).window_start(seqs[i]->committed()), site);
  }
  admission.reclaim();
  for (size_t i = 0; i < seqs.size(); ++i) {
    Lease& seq = *seqs[i];
    take(seq, pages_lacking(seq, tokens[i]), site);
    seq.progress_.tokens += tokens[i];
    seq.progress_.is_capture &= tokens[i] == 0;
    if (Blocks* blocks = units_of(seq).blocks; blocks && tokens[i])
      seq.progress_.grown_in = blocks->step;
    record(seq.serial << 24 ^ tokens[i]);
  }
  for (size_t i = 0; watcher && i < seqs.size(); ++i) {
    if (tokens[i]) watcher->grown(*seqs[i], site);
  }
  if (watcher) watcher->finished_batch();
  return true;
}

void Ledger::commit_any(std::span<Lease* const> leases, Counts tokens, Site site) {
  uint64_t batch = begin_batch();
  for (size_t i = 0; i < leases.size(); ++i) {
    Lease& lease = *leases[i];
    require_once(lease, batch);
    require_tokens(lease);
    require_count("n", tokens[i]);
    if (!lease.live()) [[unlikely]] {
      if (is_late(lease)) continue;
      used_after_release(lease, "committed", site);
    }
    if (lease.committed() + tokens[i] > lease.tokens()) [[unlikely]] {
      committed_too_many(lease, tokens[i]);
    }
  }
  for (size_t i = 0; i < leases.size(); ++i) {
    if (leases[i]->live()) leases[i]->progress_.committed += tokens[i];
  }
  if (!watcher) return;
  for (size_t i = 0; i < leases.size(); ++i) {
    Lease& lease = *leases[i];
    if (lease.live() && tokens[i]) watcher->committed(lease, lease.committed() - tokens[i], site);
  }
  watcher->finished_batch();
}

void Ledger::truncate(Lease& seq, int64_t tokens, Site site) {
  require_sequence(seq, "truncated", site);
  if (tokens < seq.committed() || tokens > seq.tokens()) {
    bad_argument("tokens must be from ", seq.committed(), " (committed) to ", seq.tokens(),
                 " (the length now), got ", tokens);
  }
  int64_t pages = units_of(seq).pages_for(tokens);
  if (pages < seq.pages().size()) {
    note("truncated", seq, seq.pages().size() - pages, site);
    give_up(seq, pages, seq.pages().size(), site);
    seq.pages_.cut(pages);
    // Pages that take these places later are not the pinned ones.
    for (Hold* hold = seq.holds_; hold && hold->end > pages; hold = hold->older) hold->end = pages;
  }
  seq.progress_.tokens = tokens;
  record(seq.serial << 24 ^ seq.tokens());
}

}  // namespace kvpool::core
