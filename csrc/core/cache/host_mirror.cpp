// Copying what the device tier has just cached to the host tier.
#include "core/cache/host_tier.h"

namespace kvpool::core {
namespace {

constexpr int64_t kSpareShare = 32;  // of the store, at most this part is kept free

// The nodes that have a prefix's pages from `from` on, in order.
std::vector<const TokenNode*> nodes_from(Prefix prefix, int64_t from) {
  std::vector<const TokenNode*> nodes;
  for (const TokenNode* node = prefix.node; node->to > from; node = node->parent)
    nodes.push_back(node);
  std::ranges::reverse(nodes);
  return nodes;
}

TokenIds ids_of(const TokenNode& node, int64_t page_size) {
  return {node.tokens, node.from * page_size};
}

}  // namespace

void HostTier::mirror(Prefix on_device, std::vector<int64_t> from, Visit visit, const Lease& source,
                      Site site) {
  // What it has of the prefix is touched first, and so outlasts the eviction that makes room.
  Prefix known = end_node_at(locate(on_device));
  if (history && known.pages == on_device.pages)  // as on the device
    visit = pieces_of(*known.node, device_.counted).front().stamp.visit;
  int64_t room, pages, bytes;
  std::vector<Gap> gaps;
  auto plan = [&] {
    room = store.stock.available() - known.pages * page_bytes_;
    gaps.clear();
    for (size_t i = 0; i < from.size(); ++i) {
      if (is_full(i) || from[i] >= units(i, on_device.pages)) continue;
      room -= find_gaps(known, i, from[i], gaps);
      if (known.pages < on_device.pages)
        gaps.push_back({i, std::max(from[i], units(i, known.pages)), units(i, on_device.pages)});
    }
    room = std::max<int64_t>(room, 0);  // what backups refer to was not available to begin with
    touch_path(known);
    pages = on_device.pages, bytes = (pages - known.pages) * page_bytes_;
    for (Gap gap : gaps) bytes += (gap.to - gap.from) * unit_bytes(gap.column);
    if (bytes <= room && (page_bytes_ || !gaps.empty())) return;
    gaps.clear();
    pages = page_bytes_ ? std::min(pages, known.pages + room / page_bytes_) : known.pages;
    bytes = (pages - known.pages) * page_bytes_;
  };
  plan();
  int64_t most = std::min(room, bytes + store.stock.capacity / kSpareShare);
  if (bytes && keep_what_is_held(most - store.stock.free)) plan();
  if (!pages) return;

  Prefix prefix = grow_along(known, on_device.first(pages), visit);
  filling_ = prefix.node;
  make_room(bytes, most);
  filling_ = nullptr;
  try {
    for (size_t i = 0; i < from.size(); ++i) {
      if (is_full(i))
        fill({i, units(i, known.pages), units(i, pages)}, prefix, on_device, visit, source, site);
    }
    for (Gap gap : gaps) fill(gap, prefix, on_device, visit, source, site);
  } catch (const std::exception&) {
    // The insert has happened, so this is only a copy that the host lacks. Whatever is wrong with
    // the memory also fails the next call that cannot do without it.
    if (pages > known.pages) {
      prefix = prefix.first(known.pages + 1);
      remove_below(*prefix.node);
      cut(*prefix.node, known.pages);
    }
    touch_path(prefix);
    return prune(prefix.node);
  }
  touch_path(prefix);
  static_cast<DeviceNode*>(on_device.node)->on_host = {prefix.node, prefix.node->version, pages};
  ledger_.record(prefix.node->serial << 32 ^ pages);
  prune(prefix.node);
}

// A store that is always full to the byte crumbles into ever smaller gaps. So it evicts a little
// more, until `most` bytes are free, while the new bytes would be scattered.
void HostTier::make_room(int64_t bytes, int64_t most) {
  if (bytes > store.stock.free) evict(store, bytes - store.stock.free);
  while (store.stock.free < most && store.would_scatter(bytes))
    evict(store, std::min(bytes, most - store.stock.free));
}

// The walk starts where the last one ended.
Prefix HostTier::locate(Prefix on_device) const {
  Prefix at = root(on_device.node->root->salt);
  for (const TokenNode* node = on_device.node; node; node = node->parent) {
    auto& [place, version, pages] = static_cast<const DeviceNode*>(node)->on_host;
    if (!place || place->version != version) continue;
    at = Prefix{place.get()}.first(std::min(pages, on_device.pages));
    break;
  }
  for (const TokenNode* node : nodes_from(on_device, at.pages)) {
    at = walk(at, ids_of(*node, page_size), std::min(node->to, on_device.pages));
    if (at.pages < node->to) break;
  }
  return at;
}

// A node has one piece of full attention, and so one kind.
Prefix HostTier::grow_along(Prefix known, Prefix on_device, Visit visit) {
  bool apart = history && known.pages &&
               !may_join(pieces_of(*known.node, device_.counted).front().stamp.visit, visit);
  for (const TokenNode* node : nodes_from(on_device, known.pages)) {
    known = grow(known, ids_of(*node, page_size), std::min(node->to, on_device.pages),
                 node->root->salt, std::exchange(apart, false));
  }
  return known;
}

// Touches the pieces from `from` on, notes what they leave out, and returns their bytes.
int64_t HostTier::find_gaps(Prefix prefix, size_t column, int64_t from, std::vector<Gap>& gaps) {
  int64_t bytes = 0, to = units(column, prefix.pages);
  each_piece(prefix, column, from, [&](Piece& piece) {
    if (piece.to < to) gaps.push_back({column, piece.to, to});
    to = piece.from;
    bytes += (piece.to - piece.from) * unit_bytes(column);
    return touch(piece), true;
  });
  if (from < to) gaps.push_back({column, from, to});
  return bytes;
}

void HostTier::fill(Gap gap, Prefix prefix, Prefix on_device, Visit visit, const Lease& source,
                    Site site) {
  UnitPool& pool = *device_.columns[gap.column].pool;
  for (int64_t to = gap.to, from; to > gap.from; to = from) {
    int64_t pages = pages_for(gap.column, to);
    auto& node = static_cast<Node&>(*prefix.first(pages).node);
    from = std::max(gap.from, units(gap.column, node.from));
    std::vector<Unit> copied(to - from);
    std::vector<Run*> runs;
    for (Run* run = device_.last_run(gap.column, on_device.first(pages)); run && run->end() > from;
         run = earlier(*run)) {
      int64_t first = std::max(run->start, from), count = std::min(run->end(), to) - first;
      if (count <= 0) continue;
      copy_ids(run->units().subspan(first - run->start, count), copied.data() + (first - from));
      runs.push_back(run);
    }

    std::vector<Extent> extents = store.take((to - from) * pool.unit_bytes);
    Ticket copy = 0;
    try {
      if (pool.memory) copy = pool.memory->save_aside(copied, store, extents);
    } catch (...) {
      store.give(extents);
      throw;
    }
    for (Run* run : runs) {
      run->copy = copy;
      if (run->start >= from || from == gap.from) run->mirrored(from, gap.to);
    }
    store.stock.cached += (to - from) * pool.unit_bytes;
    store.bytes_in += (to - from) * pool.unit_bytes;
    if (auto& changes = pool.sharing.changes)
      changes->push_back({true, gap.column, from, std::move(copied), extents});
    if (ledger_.watcher) ledger_.watcher->mirrored(store, pool, extents, copy, source, site);

    Pieces& pieces = node.pieces[gap.column];
    auto at = pieces.end();
    while (at != pieces.begin() && std::prev(at)->from > from) --at;
    if (!is_full(gap.column) || pieces.empty()) {
      pieces.insert(at, {&node, gap.column, from, from, {}});
    } else {
      order_.leave(pieces.back());
    }
    Piece& piece = *std::prev(at);
    for (Extent extent : extents) {
      if (!piece.extents.empty() &&
          piece.extents.back().offset + piece.extents.back().bytes == extent.offset) {
        piece.extents.back().bytes += extent.bytes;
      } else {
        piece.extents.push_back(extent);
      }
    }
    piece.to = to, piece.copy = copy, piece.stamp.visit = visit;
    enter(piece);
  }
}

}  // namespace kvpool::core
