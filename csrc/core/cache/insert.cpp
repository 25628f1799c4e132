// Giving the cache a sequence's pages, and a state as its checkpoint.
#include "core/cache/prefix_cache.h"

namespace kvpool::core {
namespace {

// A pass runs after the plan that was taken with it, so room that a lease has got since the last
// plan cannot have been written yet.
Arrival arrival_of(const Lease& lease, bool promised) {
  Blocks* blocks = units_of(lease).blocks;
  if (!blocks || (!promised && lease.progress().grown_in != blocks->step)) return {};
  return {blocks->awaited_in = blocks->step, promised};
}

}  // namespace

void PrefixCache::insert(const Insertion& insertion, Site site) {
  TokenIds ids = insertion.ids;
  sort_by_pool(insertion, site);
  if (insertion.before_pass) require_early_inserts();
  const std::string salt = salt_of(leases_, insertion.salt);
  require_same_ids(insertion);
  auto is_old = [&](const Lease* lease) {
    return lease && units_of(*lease).epochs.outdate(lease->progress().origin, salt);
  };
  int64_t pages = std::ranges::any_of(leases_, is_old) ? 0 : ids.size() / device_.page_size;

  // The walk starts where the sequence that knows least left off, if the tree still has that.
  static const KnownIds none;
  auto least =
      std::ranges::min_element(insertion.seqs, {}, [](Lease* seq) { return seq->ids.in_tree; });
  const KnownIds& earlier = insertion.seqs.empty() ? none : (*least)->ids;
  Prefix start = resume(earlier, pages);
  if (!start.pages) start = device_.root(salt);
  std::vector<int64_t> all;
  if (int64_t from = pages ? start.pages * device_.page_size : earlier.in_tree;
      from < ids.skipped) {
    all.resize(ids.size() - from);
    insertion.each_stretch(from, ids.size(), [&](int64_t at, auto part) {
      std::ranges::copy(part, all.begin() + (at - from));
    });
    ids = {all, from};
  }
  Prefix known = device_.walk(start, ids, pages);
  for (size_t i = 0; i < leases_.size(); ++i) {
    if (device_.columns[i].reach != Reach::checkpoint)
      require_uncached(*leases_[i], i, start.pages, known, pages);
  }

  if (device_.history && pages) visit_late(ids, known, salt);
  // What ends where earlier requests went too shares the fate of their pages, not of its own rest.
  const Run* junction =
      device_.history && known.pages == pages ? device_.last_run(device_.counted, known) : nullptr;
  std::optional<Visit> shared = junction ? std::optional(junction->stamp.visit) : std::nullopt;
  Prefix prefix = device_.grow(known, ids, pages, salt);
  for (Lease* lease : leases_) {
    if (lease && lease->ids.forked) tell_forks(*lease, insertion);
  }
  for (size_t i = 0; i < leases_.size(); ++i) {
    Lease* lease = leases_[i];
    auto [pool, reach, scale] = device_.columns[i];
    if (!lease) continue;
    ledger_.record(lease->serial << 32 ^ pages);
    if (ids.size()) ledger_.settle_salt(*lease, shared_salt(salt));
    if (insertion.before_pass) ledger_.promise(*lease);
    Adoption how{arrival_of(*lease, insertion.before_pass), shared.value_or(lease->ids.on_device)};
    if (reach == Reach::checkpoint) {
      adopt_checkpoint(*lease, i, prefix, how, site);
      continue;
    }
    remember(*lease, ids, prefix);
    if (pages && reach == Reach::all) {
      adopt(*lease, i, start.pages * scale, prefix, how);
    } else if (pages && insertion.windows != Windows::none) {
      adopt(*lease, i, insertion.windows == Windows::last ? device_.first_needed(i, pages) : 0,
            prefix, how);
    }
  }
  ledger_.record((pages ? prefix.node->serial << 32 ^ known.pages : 0) + int(insertion.windows));
  if (host_ && pages) mirror(insertion, prefix, site);
  device_.prune(prefix.node);
}

// Sequences from `alloc` have had no match. A checkpoint goes with its sequences.
void PrefixCache::visit_late(TokenIds ids, Prefix known, const std::string& salt) {
  KnownIds& first = leases_[device_.counted]->ids;
  if (!first.on_device.turn) {
    first.on_device = device_.visit(known, {}, ids, salt);
    if (host_ && !ids.skipped) {
      Prefix on_host = host_->walk(host_->root(salt), ids, ids.size() / device_.page_size);
      first.on_host = host_->visit(on_host, 0, ids, salt);
    } else {
      first.on_host = first.on_device;
    }
  }
  for (Lease* lease : leases_) {
    if (lease) lease->ids.on_device = first.on_device, lease->ids.on_host = first.on_host;
  }
}

// Gives the prefix's nodes the pages from `from` on that they lack. Those that they have were just
// of use, and so are kept longer.
void PrefixCache::adopt(Lease& seq, size_t column, int64_t from, Prefix prefix, Adoption how) {
  struct Gap {
    CacheEntry* entry;
    Run* before;
    int64_t from, to;
  };
  std::vector<Gap> gaps;
  auto [pool, reach, scale] = device_.columns[column];
  from = std::max(from, seq.pages().first());
  int64_t to = prefix.pages * scale;
  runs_.clear();
  for (TokenNode* node = prefix.node; from < to; node = node->parent) {
    CacheEntry& entry = entry_of(*node, column);
    int64_t low = std::max(from, node->from * scale);
    for (Run* run = entry.runs.back(); low < to; run = run ? run->before : nullptr) {
      if (run && run->start >= to) continue;
      if (run && run->end() > to && run->unused()) pool->sharing.split(*run, to);
      while (run && replaces_idle_ && run->unused() && run->end() > low) {
        if (run->start < low) run = &pool->sharing.split(*run, low);
        pool->uncache(*std::exchange(run, run->before));
      }
      int64_t gap = run ? std::max(run->end(), low) : low;
      if (gap < to) gaps.push_back({&entry, run, gap, to});
      if (run && run->end() > low) runs_.push_back(run);
      to = run ? std::max(run->start, low) : low;
    }
  }
  // Touching a run of a full pool touches all before it too.
  for (size_t i = reach == Reach::all ? !runs_.empty() : runs_.size(); i--;)
    pool->idle.touch(*runs_[i]);
  for (size_t i = gaps.size(); i--;)
    adopt_range(seq, *gaps[i].entry, gaps[i].before, gaps[i].from, gaps[i].to, how);
}

void PrefixCache::adopt_range(Lease& seq, CacheEntry& entry, Run* before, int64_t from, int64_t to,
                              Adoption how) {
  const PageList& pages = seq.pages();
  Sharing& sharing = units_of(seq).sharing;
  if (before && from == pages.shared() && from > pages.first() && before->end() == from &&
      before->units().back() == pages[from - 1] && before->holders == 1 && !before->drains &&
      device_.may_join(before->stamp.visit, how.visit)) {
    ledger_.share(seq, to, before);
    if (how.arrival.before_pass) before->arrival.join(how.arrival);
    before->stamp.visit = how.visit;
    if (how.was_loaded) before->mirrored(from, to);
    return sharing.note(true, *before, to - from);
  }
  int64_t at = from < pages.shared() ? pages.first() : from;  // where a run is known to start
  ledger_.share(seq, from);
  ledger_.share(seq, to);
  while (at < to) {
    Run& run = sharing.run_at(pages[at]);
    if (int64_t stop = at < from ? from : to; run.end() > stop) sharing.split(run, stop);
    at = run.end();
    if (run.start < from || run.entry) continue;
    run.entry = &entry;
    run.stamp.visit = how.visit;
    run.arrival = how.arrival;
    run.mirrored_to = how.was_loaded ? run.end() : 0;
    entry.runs.insert_after(std::exchange(before, &run), run);
    sharing.note(true, run, run.length);
  }
}

void PrefixCache::adopt_checkpoint(Lease& state, size_t column, Prefix prefix, Adoption how,
                                   Site site) {
  UnitPool& pool = units_of(state);
  Run* last = device_.last_run(column, prefix);
  if (replaces_idle_ && last && last->end() == prefix.pages && last->unused()) {
    pool.uncache(*last);
    last = device_.last_run(column, prefix);
  }
  if (last && last->end() == prefix.pages) {
    pool.idle.touch(*last);
  } else if (prefix.pages) {
    ledger_.share(state, 1);
    Run& run = pool.sharing.run_at(state.slot());
    run.start = prefix.pages - 1;
    run.stamp.visit = how.visit;
    run.arrival = how.arrival;
    run.entry = &entry_of(*prefix.node, column);
    run.entry->runs.insert_after(last && last->entry == run.entry ? last : nullptr, run);
    pool.sharing.note(true, run, 1);
    if (ledger_.watcher) ledger_.watcher->checkpointed(state, true, site);
  }
  if (!lends_checkpoints_) ledger_.spend(state, Fate::cached, site);
}

void PrefixCache::sort_by_pool(const Insertion& insertion, Site site) {
  auto& columns = device_.columns;
  size_t states = std::ranges::count(columns, Reach::checkpoint, &DeviceTier::Column::reach);
  if (insertion.seqs.size() != columns.size() - states) {
    bad_argument("seqs must have one sequence for each of the cache's ", columns.size() - states,
                 " KV pools, got ", insertion.seqs.size());
  }
  leases_.assign(columns.size(), nullptr);
  auto place = [&](Lease& lease, const char* expected) {
    require_live(lease, "cached", site);
    size_t i = std::ranges::find(columns, lease.pool, &DeviceTier::Column::pool) - columns.begin();
    if (i < columns.size() && !std::exchange(leases_[i], &lease)) return;
    bad_argument(expected, ", got ",
                 i < columns.size()       ? "two of "
                 : lease.kind == Kind::kv ? "one of another pool, "
                                          : "one of ",
                 quoted(lease.pool->name));
  };
  for (Lease* seq : insertion.seqs) {
    ledger_.require_mine(seq->pool->ledger, "lease");
    require_kind(*seq, Kind::kv);
    place(*seq, "seqs must have one sequence for each of the cache's KV pools");
    if (insertion.ids.size() > seq->committed())
      not_committed(*seq, insertion.ids.size(), "cached", site);
  }
  for (Lease* state : insertion.checkpoints) {
    ledger_.require_mine(state->pool->ledger, "checkpoint");
    place(*state, "checkpoint must be from the cache's state pool");
    require_checkpoint(*state, insertion.ids.size(), site);
  }
  if (!insertion.checkpoints.empty() && insertion.checkpoints.size() != states) {
    bad_argument("checkpoint must have one state for each of the cache's ", states,
                 " state pools, got ", insertion.checkpoints.size());
  }
}

void PrefixCache::require_early_inserts() const {
  for (auto [pool, reach, scale] : device_.columns) {
    if (!pool->blocks) {
      bad_argument("before_pass is for pools of Blocks, and ", quoted(pool->name), " is none");
    }
    if (reach == Reach::checkpoint && !lends_checkpoints_) {
      bad_argument("before_pass needs lend_checkpoints, or a hit would copy a state of ",
                   quoted(pool->name), " that is not yet computed");
    }
  }
}

void PrefixCache::require_checkpoint(const Lease& state, int64_t tokens, Site site) const {
  require_at_rest(state, "cached", site);
  if (state.committed() != tokens || tokens % device_.page_size) {
    bad_argument("a checkpoint must have consumed exactly the ", tokens, " tokens, and they must ",
                 "be a multiple of the page size, ", device_.page_size, "; it has consumed ",
                 state.committed());
  }
  if (state.pages().shared() && units_of(state).sharing.run_at(state.slot()).entry) {
    bad_argument("the ", describe(state), " is a checkpoint already");
  }
}

// A page under two keys would mean that one of them lies about its tokens, or crosses a salt.
void PrefixCache::require_uncached(const Lease& seq, size_t column, int64_t from, Prefix known,
                                   int64_t pages) const {
  auto [pool, reach, scale] = device_.columns[column];
  int64_t stop = std::min(pages * scale, seq.pages().shared());
  if (stop <= from * scale) return;
  // If the last that is cached lies on the way, so do those before it.
  const Run* last = DeviceTier::last_cached(seq, stop);
  if (!last) return;
  int64_t end = (std::min(last->end(), stop) + scale - 1) / scale;
  if (end > known.pages || known.first(end).node != last->entry->node) {
    bad_argument("the ", describe(seq),
                 " are already cached under other token ids or another salt");
  }
}

}  // namespace kvpool::core
