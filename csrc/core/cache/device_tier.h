// The prefix cache's device tier: which of the pools' units hold which tokens.
#pragma once

#include "core/cache/history.h"
#include "core/pools/unit_pool.h"

namespace kvpool::core {

// A place in the host tier's tree, for as long as its node has lost no tokens.
struct Bookmark {
  Ref<TokenNode> node;
  uint64_t version = 0;
  int64_t pages = 0;
};

struct DeviceNode final : TokenNode {
  std::unique_ptr<CacheEntry[]> entries;  // one for each pool
  Bookmark on_host;                       // how far the host tier knew the way through this node
};

inline CacheEntry& entry_of(const TokenNode& node, size_t column) {
  return static_cast<const DeviceNode&>(node).entries[column];
}

class DeviceTier final : public TokenTree, public Evictor {
 public:
  // One pool. A checkpoint counts as the one unit of the page that it ends with.
  struct Column {
    UnitPool* pool;
    Reach reach;
    int64_t scale;  // units for each of the tree's pages
  };

  DeviceTier(const std::vector<UnitPool*>& pools, int64_t page_size);
  ~DeviceTier() override;

  // The first of a pool's units that a hit of this length needs.
  int64_t first_needed(size_t column, int64_t pages) const;
  // The last run of a pool that starts within a prefix, or null.
  Run* last_run(size_t column, Prefix prefix) const;

  // The longest part of a prefix that all pools can serve, in either tier. `each_kept(column,
  // prefix, visit)` calls `visit(from, to)` for the units that a pool keeps of it, from the last
  // stretch back, until that returns false. Each pool shortens the prefix, until all agree.
  Prefix served(Prefix hit, auto each_kept) const {
    for (int64_t before = -1; hit.pages && std::exchange(before, hit.pages) != hit.pages;) {
      for (size_t i = 0; i < columns.size(); ++i) {
        if (columns[i].reach != Reach::all) hit = hit.first(longest_served(i, hit, each_kept));
      }
    }
    return hit;
  }
  Prefix served(Prefix prefix) const;

  // The last run of a sequence that is cached and starts before its unit `stop`, or null.
  static const Run* last_cached(const Lease& seq, int64_t stop);

  // Without full attention no page's tokens tell whether it is of use, and it does not.
  void begin_learning();
  // visit.cpp. A request has these ids, of which the tree has `known`.
  Visit visit(Prefix known, Prefix hit, TokenIds ids, const std::string& salt);

  static bool may_go(const Run& run);
  void evict(Pool& pool, int64_t count) override;
  void evict_all() override { clear(); }

  std::vector<Column> columns;
  size_t counted = SIZE_MAX;  // the column whose tokens the policy counts, if it learns

 private:
  // Goes back through each stretch without a gap, for one that holds a whole window.
  int64_t longest_served(size_t column, Prefix prefix, auto each_kept) const {
    int64_t pages = prefix.pages, reached = INT64_MAX, scale = columns[column].scale;
    // Where a chunk starts, nothing is needed.
    int64_t least = columns[column].pool->chunked ? first_needed(column, pages) / scale : 0;
    auto is_whole = [&] { return reached <= first_needed(column, pages); };
    each_kept(column, prefix, [&](int64_t from, int64_t to) {
      if (to < reached) pages = std::min(pages, to / scale);
      reached = from;
      return pages > least && !is_whole();
    });
    return is_whole() ? std::max(pages, least) : least;
  }

  TokenNode* drop_unserved(TokenNode* node);
  // Forgets what a pass was promised to write of a lease.
  void withdraw(const Lease& lease);

  TokenNode* new_node() const override;
  void attached(TokenNode& node) override;
  void split_contents(TokenNode& head, TokenNode& tail) override;
  void cut_contents(TokenNode& node, int64_t page) override;
  bool is_empty(const TokenNode& node) const override;
};

}  // namespace kvpool::core
