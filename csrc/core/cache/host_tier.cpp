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
    pool->require_fits(store);
    if (!pool->unit_bytes)
      bad_argument(quoted(pool->name), " has no bytes for a host tier to keep");
    if (reach == Reach::all) page_bytes_ += scale * pool->unit_bytes;
    if (reach == Reach::all || (reach == Reach::window && !leading_)) leading_ = pool;
  }
  if (!leading_) leading_ = device.columns[0].pool;
  leading_->on_let_go = [this](const Lease& seq) { touch_held(seq); };
  store.stock.evictor = this;
  store.lender = this;
}

HostTier::~HostTier() {
  clear();
  leading_->on_let_go = nullptr;
  store.stock.evictor = nullptr;
  store.lender = nullptr;
}

void HostTier::begin_learning() {
  if (!device_.history) return;
  history = std::make_unique<History>(store.stock.capacity / page_bytes_, page_size, 1);
  order_.learn_with(&history->returns);
}

Prefix HostTier::served(Prefix prefix) const {
  return device_.served(prefix, [this](size_t column, Prefix hit, auto visit) {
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
  Prefix held = locate({last->entry->node, pages_for(last->entry->column, last->end())});
  if (held.pages) touch_in_place(held);
}

// A prefix is in use for as long as a lease holds it. What was used in this round goes last, and a
// new one begins with all such prefixes. By recency, that is due when this many bytes would reach
// into the round. A policy that has learned may want the newest first, so its rounds are short.
bool HostTier::keep_what_is_held(int64_t bytes) {
  constexpr int64_t kRoundsInCapacity = 64;
  if (bytes <= 0) return false;
  bool is_due = false;
  if (order_.has_learned()) {
    is_due = store.bytes_in + bytes - bytes_at_round_ > store.stock.capacity / kRoundsInCapacity;
  } else {
    order_.each([&](const Piece& piece) {
      is_due = piece.stamp.serial > round_;
      return !is_due && (bytes -= (piece.to - piece.from) * unit_bytes(piece.column)) > 0;
    });
  }
  if (!is_due) return false;
  round_ = order_.serial();
  bytes_at_round_ = store.bytes_in;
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
  Units own = lease.pages().own();
  if (own.empty()) return;
  int64_t to = units(column, hit.pages), from = to - std::ssize(own);
  std::vector<Extent> extents;
  each_piece(hit, column, from, [&](const Piece& piece) {
    await(piece);
    auto part = extents_of(piece, std::max(piece.from, from), std::min(piece.to, to));
    extents.insert(extents.end(), part.rbegin(), part.rend());
    return true;
  });
  std::ranges::reverse(extents);
  if (ledger_.watcher) ledger_.watcher->reading(store, extents, /*drops=*/false);
  if (Memory* memory = units_of(lease).memory) memory->load(own, store, extents);
  if (ledger_.watcher) ledger_.watcher->loaded(lease, site);
  store.bytes_out += std::ssize(own) * unit_bytes(column);
}

std::vector<Lender::Copy> HostTier::copies_of(const Lease& seq, int64_t from) const {
  std::vector<const Run*> runs;
  for (int64_t at = from; at < seq.pages().shared();) {
    const Run& run = units_of(seq).sharing.run_at(seq.pages()[at]);
    if (run.entry && run.mirrored_to > run.start) runs.push_back(&run);
    at = run.end();
  }
  std::vector<Copy> copies;
  if (runs.empty() || units_of(seq).stock.evictor != &device_) return copies;
  size_t column = runs.back()->entry->column;
  Prefix known = locate({runs.back()->entry->node, pages_for(column, runs.back()->end())});
  each_piece(known, column, from, [&](const Piece& piece) {
    for (; !runs.empty(); runs.pop_back()) {
      const Run& run = *runs.back();
      int64_t first = std::max(run.start, piece.from),
              last = std::min({run.mirrored_to, piece.to, units(column, known.pages)});
      if (first < last) copies.push_back({first, last, extents_of(piece, first, last), piece.copy});
      if (run.start < piece.from) break;
    }
    return !runs.empty();
  });
  std::ranges::reverse(copies);
  return copies;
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
    Piece& piece = order_.first([this](const Piece& it) { return may_go(it); }, round_);
    TokenNode* node = piece.node;
    if (size_t column = piece.column; is_full(column)) {
      int64_t pages = (left + page_bytes_ - 1) / page_bytes_;
      remove_below(*node);
      cut(*node, std::max(node->to - pages, node->from));
    } else {
      // A window serves from its last pages.
      int64_t count = (left + unit_bytes(column) - 1) / unit_bytes(column);
      drop(piece, piece.from, std::min(piece.from + count, piece.to));
      if (order_.has_learned()) node = drop_unserved(node);
    }
    prune(node);
  }
  store.stock.evicted += store.stock.free - before;
}

// As the device's.
TokenNode* HostTier::drop_unserved(TokenNode* node) {
  if (!node->children.empty()) return node;
  int64_t pages = served({node, node->to}).pages;
  while (node->to > pages && node->children.empty() && node != filling_ &&
         pieces_of(*node, device_.counted).front().stamp.serial <= round_) {
    cut(*node, std::max(pages, node->from));
    if (node->to == node->from && node->from) prune(std::exchange(node, node->parent));
  }
  return node;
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

// The units are at one end of the piece.
void HostTier::drop(Piece& piece, int64_t from, int64_t to) {
  await(piece);
  std::vector<Extent> dropped = extents_of(piece, from, to);
  if (ledger_.watcher) ledger_.watcher->reading(store, dropped, /*drops=*/true);
  store.uncache(dropped);
  if (auto& changes = device_.columns[piece.column].pool->sharing.changes)
    changes->push_back({false, piece.column, from, {}, std::move(dropped)});
  auto [first, last] = from == piece.from ? std::pair(to, piece.to) : std::pair(piece.from, from);
  piece.extents = extents_of(piece, first, last);
  piece.from = first, piece.to = last;
  if (first < last) return;
  order_.leave(piece);
  if (Pieces& above = pieces_of(*piece.node->parent, piece.column); !above.empty())
    order_.reconsider(above.back());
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
    int64_t end = units(i, head.to);
    while (!from.empty() && from.front().from < end) {
      if (Piece& rest = from.front(); rest.to > end) {
        to.push_back({nullptr, i, rest.from, end, extents_of(rest, rest.from, end), rest.copy});
        order_.enter_beside(rest, to.back(), tokens_in(to.back()), /*before=*/!is_full(i));
        rest.extents = extents_of(rest, end, rest.to);
        rest.from = end;
      } else {
        to.splice(to.end(), from, from.begin());
      }
      to.back().node = &static_cast<Node&>(head);
    }
  }
}

void HostTier::cut_contents(TokenNode& node, int64_t page) {
  for (size_t i = 0; i < device_.columns.size(); ++i) {
    for (Pieces& pieces = pieces_of(node, i);
         !pieces.empty() && pieces.back().to > units(i, page);) {
      Piece& piece = pieces.back();
      if (history && i == device_.counted) history->evicted(node, page, node.to, piece.stamp);
      drop(piece, std::max(piece.from, units(i, page)), piece.to);
    }
  }
}

bool HostTier::is_empty(const TokenNode& node) const {
  return &node != filling_ &&
         std::ranges::all_of(static_cast<const Node&>(node).pieces, &Pieces::empty);
}

}  // namespace kvpool::core
