// What the host tier has: finding it, loading it and evicting it.
#include "core/cache/host_tier.h"

namespace kvpool::core {

HostTier::HostTier(DeviceTier& device, Store& store)
    : TokenTree(device.page_size, Tier::host),
      store(store),
      device_(device),
      ledger_(*store.ledger) {
  device.columns[0].pool->ledger->require_mine(store.ledger, "store");
  if (store.stock.evictor)
    bad_argument("a store can be the host tier of one cache, and ", quoted(store.name),
                 " already is");
  for (auto [pool, reach, scale] : device.columns) {
    pool->require_copies("a host tier");
    if (!pool->unit_bytes)
      bad_argument(quoted(pool->name), " has no bytes for a host tier to keep");
    if (reach == Reach::all) page_bytes_ += pool->unit_bytes;
    if (reach == Reach::all || (reach == Reach::window && !leading_)) leading_ = pool;
  }
  leading_->on_let_go = [this](const Lease& seq) { touch_held(seq); };
  store.stock.evictor = this;
}

HostTier::~HostTier() {
  clear();
  leading_->on_let_go = nullptr;
  store.stock.evictor = nullptr;
}

Prefix HostTier::served(Prefix prefix) const {
  return device_.served(prefix, [](size_t column, Prefix hit, auto visit) {
    each_piece(hit, column, 0, [&](const Piece& piece) { return visit(piece.from, piece.to); });
  });
}

void HostTier::touch(Prefix hit) {
  if (hit.pages) touch_in_place(end_node_at(hit));
}

void HostTier::touch_in_place(Prefix hit) {
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    if (is_full(i)) continue;
    each_piece(hit, i, device_.first_needed(i, hit.pages),
               [&](Piece& piece) { return touch(piece), true; });
  }
  touch_path(hit);
}

void HostTier::touch_held(const Lease& seq) {
  const Run* last = DeviceTier::last_cached(seq, INT64_MAX);
  if (!last) return;
  if (Prefix held = locate({last->entry->node, last->end()}); held.pages) touch_in_place(held);
}

// A prefix is in use for as long as a lease holds it. So before this many bytes would reach into
// what was used in this round, a new one begins, in which all such prefixes count as used.
bool HostTier::keep_what_is_held(int64_t bytes) {
  auto at = order_.begin();
  for (; bytes > 0 && at != order_.end() && (*at).round != round_; ++at)
    bytes -= ((*at).to - (*at).from) * unit_bytes((*at).column);
  if (bytes <= 0 || at == order_.end()) return false;
  ++round_;
  for (const Owner& owner : ledger_.owners()) {
    for (const Lease& lease : owner.leases) {
      if (lease.pool == leading_) touch_held(lease);
    }
  }
  return true;
}

// So that the pages after a prefix grow no younger with it.
Prefix HostTier::end_node_at(Prefix prefix) {
  if (!prefix.pages || prefix.pages == prefix.node->to) return prefix;
  TokenNode* rest = std::exchange(prefix.node, &split(*prefix.node, prefix.pages));
  prune(rest);  // the windows that it kept may all lie before the split
  return prefix;
}

// Towards the root, so that eviction starts from the leaves.
void HostTier::touch_path(Prefix prefix) {
  for (TokenNode* node = prefix.node; node && page_bytes_; node = node->parent) {
    for (size_t i = 0; i < device_.columns.size(); ++i) {
      if (is_full(i) && !pieces_of(*node, i).empty()) touch(pieces_of(*node, i).front());
    }
  }
}

void HostTier::load(const Lease& lease, size_t column, Prefix hit, Site site) {
  Units units = lease.pages().own();
  if (units.empty()) return;
  int64_t from = hit.pages - std::ssize(units);
  std::vector<Extent> extents;
  each_piece(hit, column, from, [&](const Piece& piece) {
    await(piece);
    auto part = extents_of(piece, std::max(piece.from, from), std::min(piece.to, hit.pages));
    extents.insert(extents.end(), part.rbegin(), part.rend());
    return true;
  });
  std::ranges::reverse(extents);
  if (ledger_.watcher) ledger_.watcher->reading(store, extents, /*drops=*/false);
  if (Memory* memory = units_of(lease).memory) memory->load(units, store, extents);
  if (ledger_.watcher) ledger_.watcher->loaded(lease, site);
  store.bytes_out += std::ssize(units) * unit_bytes(column);
}

// Full attention goes from its leaves.
bool HostTier::may_go(const Piece& piece) const {
  return !is_full(piece.column) || std::ranges::all_of(piece.node->children, [&](const auto& edge) {
    return pieces_of(*edge.second, piece.column).empty();
  });
}

void HostTier::evict(Pool&, int64_t bytes) {
  if (!filling_) keep_what_is_held(bytes);
  int64_t before = store.stock.free;
  for (int64_t left; (left = before + bytes - store.stock.free) > 0;) {
    Piece& piece = order_.first([this](const Piece& it) { return may_go(it); });
    Node* node = piece.node;
    int64_t each = is_full(piece.column) ? page_bytes_ : unit_bytes(piece.column);
    int64_t pages = std::min((left + each - 1) / each, piece.to - piece.from);
    if (is_full(piece.column)) {
      remove_below(*node);
      cut(*node, piece.to - pages);
    } else {
      drop(piece, piece.from, piece.from + pages);  // a window serves from its last pages
    }
    prune(node);
  }
  store.stock.evicted += store.stock.free - before;
}

std::vector<Extent> HostTier::extents_of(const Piece& piece, int64_t from, int64_t to) const {
  int64_t skip = (from - piece.from) * unit_bytes(piece.column),
          left = (to - from) * unit_bytes(piece.column);
  std::vector<Extent> part;
  for (auto at = piece.extents.begin(); left > 0; skip = std::max<int64_t>(skip - at++->bytes, 0)) {
    if (skip >= at->bytes) continue;
    left -= part.emplace_back(at->offset + skip, std::min(at->bytes - skip, left)).bytes;
  }
  return part;
}

void HostTier::await(const Piece& piece) const {
  if (Memory* memory = device_.columns[piece.column].pool->memory; memory && piece.copy)
    memory->await(piece.copy, &store);
}

// The pages are at one end of the piece.
void HostTier::drop(Piece& piece, int64_t from, int64_t to) {
  await(piece);
  std::vector<Extent> dropped = extents_of(piece, from, to);
  if (ledger_.watcher) ledger_.watcher->reading(store, dropped, /*drops=*/true);
  store.stock.cached -= (to - from) * unit_bytes(piece.column);
  store.give(dropped);
  auto [first, last] = from == piece.from ? std::pair(to, piece.to) : std::pair(piece.from, from);
  piece.extents = extents_of(piece, first, last);
  piece.from = first, piece.to = last;
  if (first < last) return;
  order_.leave(piece);
  Pieces& pieces = piece.node->pieces[piece.column];
  pieces.erase(&piece == &pieces.back()
                   ? std::prev(pieces.end())
                   : std::ranges::find(pieces, &piece, [](Piece& it) { return &it; }));
}

TokenNode* HostTier::new_node() const {
  auto node = std::make_unique<Node>();
  node->pieces.resize(device_.columns.size());
  return node.release();
}

void HostTier::split_contents(TokenNode& head, TokenNode& tail) {
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    Pieces &from = pieces_of(tail, i), &to = pieces_of(head, i);
    while (!from.empty() && from.front().from < head.to) {
      if (Piece& rest = from.front(); rest.to > head.to) {
        to.push_back({nullptr, i, rest.from, head.to, extents_of(rest, rest.from, head.to),
                      rest.copy, rest.round});
        is_full(i) ? order_.enter_after(rest, to.back()) : order_.enter_before(rest, to.back());
        rest.extents = extents_of(rest, head.to, rest.to);
        rest.from = head.to;
      } else {
        to.splice(to.end(), from, from.begin());
      }
      to.back().node = &static_cast<Node&>(head);
    }
  }
}

void HostTier::cut_contents(TokenNode& node, int64_t page) {
  for (Pieces& pieces : static_cast<Node&>(node).pieces) {
    while (!pieces.empty() && pieces.back().to > page)
      drop(pieces.back(), std::max(pieces.back().from, page), pieces.back().to);
  }
}

bool HostTier::is_empty(const TokenNode& node) const {
  return &node != filling_ &&
         std::ranges::all_of(static_cast<const Node&>(node).pieces, &Pieces::empty);
}

}  // namespace kvpool::core
