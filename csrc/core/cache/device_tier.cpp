#include "core/cache/device_tier.h"

namespace kvpool::core {

// Full attention goes from its leaves. A window or a checkpoint is needed by nothing else.
bool DeviceTier::may_go(const Run& run) {
  if (run.entry->reach != Reach::all) return true;
  if (run.after) return !run.after->unused();
  return std::ranges::none_of(run.entry->node->children, [&](const auto& edge) {
    const Run* next = entry_of(*edge.second, run.entry->column).runs.front();
    return next && next->unused();
  });
}

DeviceTier::DeviceTier(const std::vector<UnitPool*>& pools, int64_t page_size)
    : TokenTree(page_size, Tier::device) {
  for (UnitPool* pool : pools) {
    pool->sharing.prepare();
    if (pool->kind == Kind::state) {
      columns.push_back({pool, Reach::checkpoint, 1});
    } else {
      columns.push_back(
          {pool, pool->window ? Reach::window : Reach::all, page_size / pool->page_size});
    }
  }
  for (auto [pool, reach, scale] : columns) {
    pool->stock.evictor = this;
    pool->fork_step = scale;
    if (pool->blocks) pool->blocks->on_broken_promise = [this](auto& lease) { withdraw(lease); };
  }
}

DeviceTier::~DeviceTier() {
  clear();
  for (auto [pool, reach, scale] : columns) {
    pool->stock.evictor = nullptr;
    pool->fork_step = 1;
    pool->idle.order.learn_with(nullptr);
    if (pool->blocks) pool->blocks->on_broken_promise = nullptr;
  }
}

void DeviceTier::begin_learning() {
  auto full = std::ranges::find(columns, Reach::all, &Column::reach);
  if (full == columns.end()) return;
  counted = full - columns.begin();
  int64_t units = 0;  // of that stock, for each page
  for (auto [pool, reach, scale] : columns)
    units += scale * (reach == Reach::all && &pool->stock == &full->pool->stock);
  history =
      std::make_unique<History>(full->pool->stock.capacity / units, page_size, columns.size());
  for (size_t i = columns.size(); i--;)
    columns[i].pool->idle.order.learn_with(&history->returns, i);
}

int64_t DeviceTier::first_needed(size_t column, int64_t pages) const {
  if (columns[column].reach == Reach::checkpoint) return std::max<int64_t>(pages - 1, 0);
  return columns[column].pool->window_start(pages * page_size);
}

Run* DeviceTier::last_run(size_t column, Prefix prefix) const {
  Run* run = prefix.node ? entry_of(*prefix.node, column).last() : nullptr;
  while (run && run->start >= prefix.pages * columns[column].scale) run = earlier(*run);
  return run;
}

Prefix DeviceTier::served(Prefix prefix) const {
  return served(prefix, [this](size_t column, Prefix hit, auto visit) {
    for (Run* run = last_run(column, hit); run && visit(run->start, run->end());)
      run = earlier(*run);
  });
}

const Run* DeviceTier::last_cached(const Lease& seq, int64_t stop) {
  const Run* last = nullptr;
  for (int64_t at = seq.pages().first(); at < std::min(stop, seq.pages().shared());) {
    const Run& run = units_of(seq).sharing.run_at(seq.pages()[at]);
    if (run.entry) last = &run;
    at = run.end();
  }
  return last;
}

void DeviceTier::evict(Pool& short_one, int64_t count) {
  Stock& stock = short_one.stock;
  auto has_it = [&](const Column& column) { return &column.pool->stock == &stock; };
  EvictionOrder<Run>& order = std::ranges::find_if(columns, has_it)->pool->idle.order;
  int64_t before = stock.free;
  for (int64_t left; (left = before + count - stock.free) > 0;) {
    Run& run = order.first(may_go);
    TokenNode* node = run.entry->node;
    auto [pool, reach, scale] = columns[run.entry->column];
    if (reach == Reach::all) {
      remove_below(*node);
      node = &cut(*node, std::max(run.start, run.end() - left) / scale);
    } else {
      // A window serves from its last pages, so the first ones go first.
      if (left < run.length) pool->sharing.split(run, run.start + left);
      pool->uncache(run);
      // While there is room, the pages show the next request where to leave a checkpoint.
      if (order.has_learned() && has_it(columns[counted])) node = drop_unserved(node);
    }
    prune(node);
  }
  stock.evicted += stock.free - before;
}

// Pages are of no use without a window or a checkpoint at or after them. Returns what is left of
// the way to `node`.
TokenNode* DeviceTier::drop_unserved(TokenNode* node) {
  if (!node->children.empty()) return node;
  int64_t pages = served(Prefix{node, node->to}).pages;
  while (node->to > pages && node->children.empty()) {
    int64_t from = std::max(pages, node->from);
    for (size_t i = 0; i < columns.size(); ++i) {
      const Run* run = entry_of(*node, i).runs.back();
      for (; run && run->end() > from * columns[i].scale; run = run->before) {
        if (!run->unused()) return node;
      }
    }
    node = &cut(*node, from);
    if (node->to == node->from && node->from) prune(std::exchange(node, node->parent));
  }
  return node;
}

// Its runs are held, so they outlast being dropped from the tree.
void DeviceTier::withdraw(const Lease& lease) {
  UnitPool& pool = units_of(lease);
  std::vector<Run*> runs;
  pool.each_shared_run(lease.pages(), [&](Run& run) { runs.push_back(&run); });
  for (Run* run : runs) {
    if (!run->entry || !pool.blocks->is_promised(*run)) continue;
    TokenNode* node = run->entry->node;
    if (run->entry->reach == Reach::all) {
      remove_below(*node);
      node = &cut(*node, run->start / columns[run->entry->column].scale);
    } else {
      pool.uncache(*run);
    }
    prune(node);
  }
}

TokenNode* DeviceTier::new_node() const {
  auto node = std::make_unique<DeviceNode>();
  node->entries = std::make_unique<CacheEntry[]>(columns.size());
  for (size_t i = 0; i < columns.size(); ++i)
    node->entries[i] = {
        node.get(), nullptr, i, columns[i].reach, (i == counted) * columns[i].pool->page_size, {}};
  return node.release();
}

void DeviceTier::attached(TokenNode& node) {
  for (size_t i = 0; i < columns.size(); ++i) entry_of(node, i).above = &entry_of(*node.parent, i);
}

void DeviceTier::split_contents(TokenNode& head, TokenNode& tail) {
  for (size_t i = 0; i < columns.size(); ++i) {
    CacheEntry &from = entry_of(tail, i), &to = entry_of(head, i);
    int64_t end = head.to * columns[i].scale;
    for (Run* run; (run = from.runs.front()) && run->start < end; run->entry = &to) {
      if (run->end() > end) columns[i].pool->sharing.split(*run, end);
      from.runs.remove(*run);
      to.runs.push_back(*run);
    }
  }
}

void DeviceTier::cut_contents(TokenNode& node, int64_t page) {
  for (size_t i = 0; i < columns.size(); ++i) {
    auto [pool, reach, scale] = columns[i];
    for (Run* run; (run = entry_of(node, i).runs.back()) && run->end() > page * scale;) {
      if (run->start < page * scale) run = &pool->sharing.split(*run, page * scale);
      if (i == counted) history->evicted(node, run->start / scale, run->end() / scale, run->stamp);
      pool->uncache(*run);
    }
  }
  int64_t& known = static_cast<DeviceNode&>(node).on_host.pages;
  known = std::min(known, page);
}

bool DeviceTier::is_empty(const TokenNode& node) const {
  return std::all_of(&entry_of(node, 0), &entry_of(node, 0) + columns.size(),
                     [](const CacheEntry& entry) { return entry.runs.empty(); });
}

}  // namespace kvpool::core
