// The token ids that a lease's tokens are known to have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <span>
#include <vector>

#include "core/base/ref.h"
#include "core/pools/returns.h"

namespace kvpool::core {

// A node of a prefix cache, as a lease knows it.
struct Place {
  virtual ~Place() = default;
  uint32_t refs = 0;
};
inline void dispose(Place* place) { delete place; }

// Tokens that a fork shares with its parent, and whose ids neither knew at the time. The first to
// be inserted writes them here, for the others to be compared with.
struct ForkedIds {
  uint32_t refs = 0;
  int64_t from = 0;
  Ref<ForkedIds> earlier;  // those before `from`
  std::vector<int64_t> ids = {};
};
// Without recursion: a beam is forked at every step.
inline void dispose(ForkedIds* last) {
  Ref<ForkedIds> earlier = std::move(last->earlier);
  delete last;
  while (earlier && earlier->refs == 1) earlier = std::move(earlier->earlier);
}

// Those of its hit, its inserts and a transfer's sender. Most are read from the cache's tree, which
// keeps them for it even once they have been evicted.
struct KnownIds {
  Ref<Place> place;  // where the first `in_tree` of them end, or a node after that
  int64_t in_tree = 0;
  std::vector<int64_t> rest = {};
  Ref<ForkedIds> forked = {};  // of its first `forked_to` tokens
  int64_t forked_to = 0;
  Visit on_device = {}, on_host = {};  // what each tier's eviction makes of the pages that it adds

  int64_t size() const { return in_tree + std::ssize(rest); }
  void cut(int64_t tokens) {
    rest.resize(std::clamp<int64_t>(tokens - in_tree, 0, std::ssize(rest)));
    in_tree = std::min(in_tree, tokens);
    forked_to = std::min(forked_to, tokens);
  }
  // Adds those of these ids, which begin at token `first`, that go on from its own.
  void learn(int64_t first, std::span<const int64_t> ids) {
    if (int64_t had = size() - first; had >= 0 && had < std::ssize(ids))
      rest.insert(rest.end(), ids.begin() + had, ids.end());
  }
  void clear() { place = nullptr, forked = nullptr, on_device = on_host = {}, cut(0); }

  // For a fork of its first `tokens`.
  KnownIds fork(int64_t tokens) {
    if (int64_t from = std::max(size(), forked_to); tokens > from) {
      forked = new ForkedIds{.from = from, .earlier = forked};
      forked_to = tokens;
    }
    KnownIds copy = *this;
    copy.cut(tokens);
    return copy;
  }
  // Calls `visit(record, to)` for each record that has some of its tokens, which end at `to`.
  void each_forked(auto visit) const {
    int64_t to = forked_to;
    for (ForkedIds* each = forked.get(); each; each = each->earlier.get()) {
      if (each->from < to) visit(*each, std::exchange(to, each->from));
    }
  }
};

}  // namespace kvpool::core
