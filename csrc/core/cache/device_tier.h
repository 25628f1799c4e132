// The prefix cache's device tier: which of the pools' units hold which tokens.
#pragma once

#include "core/cache/token_tree.h"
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

  // The last run of a sequence that is cached and starts before its unit `stop`, or null.
  static const Run* last_cached(const Lease& seq, int64_t stop);

  void evict(Pool& pool, int64_t count) override;
  void evict_all() override { clear(); }

  std::vector<Column> columns;

 private:
  TokenNode* new_node() const override;
  void attached(TokenNode& node) override;
  void split_contents(TokenNode& head, TokenNode& tail) override;
  void cut_contents(TokenNode& node, int64_t page) override;
  bool is_empty(const TokenNode& node) const override;
};

}  // namespace kvpool::core
