// The prefix cache's host tier: copies of cached units, in a store.
#pragma once

#include <list>

#include "core/cache/device_tier.h"
#include "core/ledger/ledger.h"
#include "core/pools/store.h"

namespace kvpool::core {

// It is written as the device tier is, and not as that evicts: an eviction hands its pages out at
// once, so a pass would wait for the copy. It thus needs nothing of the device to serve a prefix.
class HostTier final : public TokenTree, public Evictor, public Lender {
 public:
  HostTier(DeviceTier& device, Store& store);
  ~HostTier() override;

  // Copies what the device has of a prefix and this tier lacks, as far as there is room. `from` is
  // the first unit that is wanted of each pool, and `source` is named if the copy is damaged.
  void mirror(Prefix on_device, std::vector<int64_t> from, Visit visit, const Lease& source,
              Site site);
  void begin_learning();
  // visit.cpp. As the device's. It moves `known` to a node that ends there.
  Visit visit(Prefix& known, int64_t hit, TokenIds ids, const std::string& salt);
  // As much of a prefix of the device's as this tier knows.
  Prefix locate(Prefix on_device) const;
  // The longest part of a prefix that every pool can serve.
  Prefix served(Prefix prefix) const;
  // Makes what a hit needs the most recently used.
  void touch(Prefix hit);
  // Fills the lease's own units, which end where the hit does.
  void load(const Lease& lease, size_t column, Prefix hit, Site site);

  std::vector<Copy> copies_of(const Lease& seq, int64_t from) const override;
  void evict(Pool& store, int64_t bytes) override;
  void evict_all() override { clear(); }

  Store& store;

 private:
  friend class Auditor;
  struct Node;
  // Neighbouring units of one pool, by their place in its sequences. With full attention, a node
  // has exactly one for all its pages.
  struct Piece {
    Node* node;
    size_t column;
    int64_t from, to;
    std::vector<Extent> extents;
    Ticket copy = 0;
    Piece *prev = nullptr, *next = nullptr;  // in the order of eviction
    Stamp stamp = {};
  };
  using Pieces = std::list<Piece>;
  struct Node final : TokenNode {
    std::vector<Pieces> pieces;  // for each pool, in order
  };
  struct Gap {
    size_t column;
    int64_t from, to;
  };
  static Pieces& pieces_of(TokenNode& node, size_t column) {
    return static_cast<Node&>(node).pieces[column];
  }
  // From the last piece that overlaps a prefix's units from `from` on, back to the first, until
  // `visit` returns false.
  void each_piece(Prefix prefix, size_t column, int64_t from, auto visit) const {
    for (TokenNode* node = prefix.node; node && units(column, node->to) > from;
         node = node->parent) {
      Pieces& pieces = pieces_of(*node, column);
      for (auto at = pieces.rbegin(); at != pieces.rend() && at->to > from; ++at) {
        if (at->from < units(column, prefix.pages) && !visit(*at)) return;
      }
    }
  }
  // A pool may have several units for each of the tree's pages.
  int64_t units(size_t column, int64_t pages) const {
    return pages * device_.columns[column].scale;
  }
  int64_t pages_for(size_t column, int64_t units) const {
    return (units + device_.columns[column].scale - 1) / device_.columns[column].scale;
  }

  // host_mirror.cpp
  Prefix grow_along(Prefix known, Prefix on_device, Visit visit);
  int64_t find_gaps(Prefix prefix, size_t column, int64_t from, std::vector<Gap>& gaps);
  void make_room(int64_t bytes, int64_t most);
  void fill(Gap gap, Prefix prefix, Prefix on_device, Visit visit, const Lease& source, Site site);

  // host_tier.cpp
  bool may_go(const Piece& piece) const;
  Prefix end_node_at(Prefix prefix);
  int64_t tokens_in(const Piece& piece) const {
    return piece.column == device_.counted
               ? (piece.to - piece.from) * device_.columns[piece.column].pool->page_size
               : 0;
  }
  void enter(Piece& piece) {
    order_.enter(piece, tokens_in(piece), (piece.to - piece.from) * unit_bytes(piece.column));
  }
  void touch(Piece& piece) { order_.leave(piece), enter(piece); }
  TokenNode* drop_unserved(TokenNode* node);
  void touch_in_place(Prefix hit);
  void touch_held(const Lease& seq);
  bool keep_what_is_held(int64_t bytes);
  void touch_path(Prefix prefix);
  int64_t unit_bytes(size_t column) const { return device_.columns[column].pool->unit_bytes; }
  bool is_full(size_t column) const { return device_.columns[column].reach == Reach::all; }
  std::vector<Extent> extents_of(const Piece& piece, int64_t from, int64_t to) const;
  void await(const Piece& piece) const;
  void drop(Piece& piece, int64_t from, int64_t to);

  TokenNode* new_node() const override;
  void split_contents(TokenNode& head, TokenNode& tail) override;
  void cut_contents(TokenNode& node, int64_t page) override;
  bool is_empty(const TokenNode& node) const override;

  DeviceTier& device_;
  Ledger& ledger_;
  int64_t page_bytes_ = 0;  // of all the pools with full attention
  EvictionOrder<Piece> order_;
  UnitPool* leading_ = nullptr;  // the pool whose sequences tell which prefixes are in use
  // A round began after this serial, when so many bytes had come in. Nothing older is in use.
  uint64_t round_ = 0;
  int64_t bytes_at_round_ = 0;
  const TokenNode* filling_ = nullptr;  // not to be pruned, though it may have nothing yet
};

}  // namespace kvpool::core
