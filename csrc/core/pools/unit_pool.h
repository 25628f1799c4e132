#pragma once

#include <bit>
#include <functional>

#include "core/pools/blocks.h"
#include "core/pools/memory.h"
#include "core/pools/watcher.h"

namespace kvpool::core {

struct PoolShape {
  std::string name;
  Kind kind = Kind::kv;
  int64_t capacity = 0;
  int64_t page_size = 1;
  int64_t window = 0;      // in tokens; 0 for none
  int64_t unit_bytes = 0;  // what a backup of one unit takes
  Memory* memory = nullptr;
  // Whose numbers it draws on, and whose plan its copies go in: in place of the capacity, the
  // bytes and the memory above.
  Blocks* blocks = nullptr;
  bool chunked = false;  // the window does not slide, but starts anew every `window` tokens
  bool zeroes = true;    // new states, unless they are asked for without
};

// A pool of numbered pages or slots. Only its ledger and its prefix cache change it.
class UnitPool final : public Pool {
 public:
  UnitPool(const PoolContext& context, const PoolShape& shape);

  Facts facts() const override { return {page_size, unit_bytes}; }
  std::vector<Standing> standings() const override;

  int64_t whole_pages(int64_t tokens) const {
    return shift_ >= 0 ? tokens >> shift_ : tokens / page_size;
  }
  int64_t pages_for(int64_t tokens) const { return whole_pages(tokens + page_size - 1); }
  int64_t units_for(int64_t tokens) const { return kind == Kind::kv ? pages_for(tokens) : 1; }
  // The first page that a sequence needs once this many tokens are committed.
  int64_t window_start(int64_t committed) const {
    if (!window || committed < window) return 0;
    return whole_pages(committed - (chunked ? committed % window : window));
  }

  // A window bounds the pages that a sequence holds, but its list also has those that it gave up.
  void require_span(int64_t pages) const {
    if (window && pages > kMaxUnits) [[unlikely]] {
      bad_argument(
          "a sequence may span 2**28 pages at most, counting those behind its window, got ", pages);
    }
  }

  // Appends free units to a list that has room for them.
  void take(PageList& pages, int64_t count) { free.take(count, pages); }
  // These units are given up, and no pin covers them.
  void drop(const PageList& pages, int64_t from, int64_t to, Parting parting) {
    if (pages.shared() > from) [[unlikely]] {
      return drop_shared(pages, from, to, parting);
    }
    give(pages.range(from, to), parting);
  }
  // Undoes `take`, so that the next call gets the same units as if this one had not been made.
  void put_back(PageList& pages, Parting parting);
  // The same for units that a backup kept.
  void drop_kept(Units units, Parting parting) { give(sharing.drop(units), parting); }
  void begin_draining(const Drain& drain);
  void end_draining(const Drain& drain);
  // Makes the first `count` units fit to be shared. See Sharing::begin for `onto`.
  void share(PageList& pages, int64_t count, Run* onto);
  void uncache(Run& run) { give(take_out(run), {}); }
  // Takes a checkpoint out of the cache, bytes and all, for whoever is to hold it next.
  Unit claim(Run& checkpoint) { return ++stock.evicted, take_out(checkpoint)[0]; }

  void each_shared_run(const PageList& pages, auto visit) const {
    for (int64_t at = pages.first(); at < pages.shared();) {
      Run& run = sharing.run_at(pages[at]);
      at += run.length;
      visit(run);
    }
  }
  void zero(Unit slot) const {
    if (zeroes && memory) memory->zero(slot);
  }
  // Before a call that copies its units to a store.
  void require_fits(const Store& store) const;

  const int64_t page_size, window, unit_bytes;
  const bool chunked, zeroes;
  Blocks* const blocks;
  const std::unique_ptr<Numbers> own_numbers;  // or else its blocks'
  FreeList& free;
  Sharing& sharing;
  IdleRuns& idle;
  Memory* memory;  // null for books alone
  Epochs epochs;
  // Its pages in one of its cache's. Forks share no part of one: it could not be under two keys.
  int64_t fork_step = 1;
  std::function<void(const Lease&)> on_let_go;  // of shared pages; its host tier's

 private:
  // Only cached units are copied aside, so this is the one way to a reuse that must wait.
  Units take_out(Run& run) {
    if (run.copy && memory) memory->await(run.copy, nullptr);
    return sharing.uncache(run);
  }
  void give(Units units, Parting parting) {
    free.give(units);
    if (watcher_) [[unlikely]]
      watcher_->freed(*this, units, parting);
  }
  [[gnu::noinline]] void drop_shared(const PageList& pages, int64_t from, int64_t to,
                                     Parting parting);

  Numbers& numbers() const { return blocks ? blocks->numbers : *own_numbers; }

  int shift_;  // log2(page_size), or -1
};

inline UnitPool& units_of(const Lease& lease) { return *static_cast<UnitPool*>(lease.pool); }

}  // namespace kvpool::core
