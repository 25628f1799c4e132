// Telling the eviction policy of a request: what of its prefix has come back, and what is new.
#include "core/cache/prefix_cache.h"

namespace kvpool::core {
namespace {

// `each_item(visit)` calls `visit(order, item)` for the tier's full attention along `known`, from
// its end. Returns what the request's new pages are to be cached as, and what the last of the
// others are.
std::pair<Visit, Visit> visit_tier(History& history, Prefix known, TokenIds ids,
                                   const std::string& salt, int64_t page_size, auto each_item) {
  History::Recalled recalled = history.recall(known, ids, salt);
  Visit::Request request{ids.size() - recalled.pages * page_size, recalled.age};
  Visit deepest = recalled.visit, last = {};
  bool came_back = deepest.turn;
  each_item([&](auto& order, auto& item) {
    Stamp& stamp = item.stamp;
    if (!deepest.turn) {
      deepest = stamp.visit;
      request.away = stamp.waiting ? history.returns.now() - stamp.since : 0;
    }
    came_back |= order.came_back(item);
    stamp.visit = stamp.visit.again(request);
    if (!last.turn) last = stamp.visit;
  });
  if (came_back) history.returns.count_request();
  // What it adds to the tier may be mostly what that had evicted.
  bool is_new = request.new_tokens >= (recalled.pages - known.pages) * page_size;
  return {is_new ? deepest.continued(request) : deepest.again(request), last};
}

}  // namespace

Visit DeviceTier::visit(Prefix known, Prefix hit, TokenIds ids, const std::string& salt) {
  auto [fresh, last] = visit_tier(*history, known, ids, salt, page_size, [&](auto visit) {
    for (size_t i = 0; i < columns.size(); ++i) {
      auto [pool, reach, scale] = columns[i];
      Run* run = reach == Reach::all ? last_run(i, known) : nullptr;
      if (run && run->end() > known.pages * scale) pool->sharing.split(*run, known.pages * scale);
      for (; run; run = earlier(*run)) visit(pool->idle.order, *run);
    }
  });
  for (size_t i = 0; i < columns.size() && hit.pages; ++i) {
    if (columns[i].reach == Reach::all) continue;
    int64_t from = first_needed(i, hit.pages);
    for (Run* run = last_run(i, hit); run && run->end() > from; run = earlier(*run))
      run->stamp.visit = last;
  }
  return fresh;
}

Visit HostTier::visit(Prefix& known, int64_t hit, TokenIds ids, const std::string& salt) {
  known = end_node_at(known);
  auto [fresh, last] = visit_tier(*history, known, ids, salt, page_size, [&](auto visit) {
    for (size_t i = 0; i < device_.columns.size(); ++i) {
      if (is_full(i)) each_piece(known, i, 0, [&](Piece& it) { return visit(order_, it), true; });
    }
  });
  for (size_t i = 0; i < device_.columns.size() && hit; ++i) {
    if (is_full(i)) continue;
    each_piece(known.first(hit), i, device_.first_needed(i, hit),
               [&, last = last](Piece& piece) { return piece.stamp.visit = last, true; });
  }
  return fresh;
}

}  // namespace kvpool::core
