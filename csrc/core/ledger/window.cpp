// Sliding windows, and the count of what a growing batch can have.
#include <map>

#include "core/ledger/ledger.h"

namespace kvpool::core {

namespace {

int64_t first_after(const Lease& seq, int64_t growth) {
  return growth ? std::max(seq.pages().first(), units_of(seq).window_start(seq.committed()))
                : seq.pages().first();
}

}  // namespace

// Gives up the pages before `first`.
[[gnu::noinline]] void Ledger::slide(Lease& seq, int64_t first, Site site) {
  if (first <= seq.pages().first()) return;
  int64_t stop = std::min(first, seq.pages().size());
  note("slid past", seq, stop - seq.pages().first(), site);
  give_up(seq, seq.pages().first(), stop, site);
  seq.pages_.skip_to(first);
  record(seq.serial << 32 ^ first);
}

bool Ledger::skip_to_window(std::span<Lease* const> seqs, int64_t tokens, Site site) {
  report_dropped();
  require_awake();
  require_count("tokens", tokens);
  auto first_of = [&](Lease& seq) {
    return std::max(seq.pages().first(), units_of(seq).window_start(tokens));
  };
  auto pages_of = [&](Lease& seq) {
    return units_of(seq).pages_for(std::max(tokens, seq.tokens()));
  };
  uint64_t batch = begin_batch();
  admission.begin();
  for (Lease* seq : seqs) {
    require_once(*seq, batch);
    require_live(*seq, "extended", site);
    units_of(*seq).require_span(pages_of(*seq));
    int64_t had = std::max(first_of(*seq), seq->pages().size());
    admission.want(units_of(*seq), pages_of(*seq) - had);
    admission.of(units_of(*seq)).kept += had - first_of(*seq);
  }
  if (!admission.fits()) return false;
  for (Lease* seq : seqs) {
    if (pages_of(*seq) > seq->pages_.capacity()) seq->pages_.reserve(pages_of(*seq));
  }

  for (Lease* seq : seqs) slide(*seq, first_of(*seq), site);
  admission.reclaim();
  for (Lease* seq : seqs) {
    seq->progress_.tokens = std::max(tokens, seq->tokens());
    seq->progress_.committed =
        std::max(seq->committed(), seq->pages().first() * units_of(*seq).page_size);
    take(*seq, pages_of(*seq) - seq->pages().size(), site);
    if (watcher) watcher->grown(*seq, site);
  }
  return true;
}

// The pools look short. Adds what the batch's windows would free first, and what it would keep.
[[gnu::noinline]] bool Ledger::fits_after_sliding(std::span<Lease* const> seqs, Counts tokens) {
  std::map<std::pair<UnitPool*, Unit>, uint32_t> dropped;  // shared pages, and by how many
  for (size_t i = 0; i < seqs.size(); ++i) {
    Lease& seq = *seqs[i];
    UnitPool& pool = units_of(seq);
    int64_t first = first_after(seq, tokens[i]);
    int64_t unpinned = std::max<int64_t>(seq.pages().first(), seq.holds() ? seq.holds()->end : 0);
    Admission::Demand& demand = admission.of(pool);
    const PageList& pages = seq.pages();
    const Run* run = nullptr;
    for (int64_t page = pages.first(); page < first; ++page) {
      bool shared = page < pages.shared();
      if (shared && (!run || page == run->end())) run = &pool.sharing.run_at(pages[page]);
      if (page < unpinned) continue;
      demand.returning +=
          !shared || (++dropped[{&pool, pages[page]}] == run->holders && !run->drains);
    }
    demand.kept += seq.pages().size() - first;
  }
  if (admission.fits()) return true;

  // `kept` has counted a shared page once for each holder. That only matters if it is too many.
  if (!admission.shortage().never_fits) return false;
  std::map<UnitPool*, std::vector<Unit>> shared;
  for (size_t i = 0; i < seqs.size(); ++i) {
    Lease& seq = *seqs[i];
    UnitPool& pool = units_of(seq);
    int64_t first = first_after(seq, tokens[i]);
    if (first >= seq.pages().shared()) continue;
    Units units = seq.pages().range(first, seq.pages().shared());
    shared[&pool].insert(shared[&pool].end(), units.begin(), units.end());
  }
  for (auto& [pool, units] : shared) {
    std::vector<bool> seen(pool->stock.capacity + 1);
    for (Unit unit : units) {
      admission.of(*pool).kept -= seen[unit];
      seen[unit] = true;
    }
  }
  return false;
}

}  // namespace kvpool::core
