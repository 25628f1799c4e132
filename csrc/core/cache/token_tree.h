// A radix tree of token ids: edges of whole pages, one tree for each salt. Each tier of the prefix
// cache is one of these, and hangs its own memory on the nodes.
#pragma once

#include <map>

#include "core/cache/events.h"
#include "core/pools/lease.h"

namespace kvpool::core {

// A sequence's token ids, of which the first `skipped` were left out.
struct TokenIds {
  TokenIds(std::span<const int64_t> rest, int64_t skipped = 0) : rest(rest), skipped(skipped) {}
  int64_t size() const { return skipped + std::ssize(rest); }
  const int64_t* from(int64_t token) const { return rest.data() + (token - skipped); }

  std::span<const int64_t> rest;
  int64_t skipped;
};

struct TokenNode : Place {
  ~TokenNode() override;

  // Not of a root. It may be of an earlier cache, with another page size.
  int64_t first_token() const { return from * (std::ssize(tokens) / (to - from)); }

  // By a hash of their first page. A tree, since a hash table would stop the world to grow.
  using Children = std::multimap<uint64_t, TokenNode*>;

  TokenNode *parent = nullptr, *root = this;  // a root has no pages
  uint64_t serial = 0, version = 0;           // the second changes whenever it loses tokens
  int64_t from = 0, to = 0;                   // its pages of the sequence
  std::vector<int64_t> tokens;
  std::vector<uint64_t> hashes;  // one for each page, while there are events
  // For the tier's History: its hash where the node starts, and at each mark up to its end.
  struct Mark {
    int64_t page;
    uint64_t sum;
  };
  uint64_t sum = 0;
  std::vector<Mark> marks;
  Children children;
  Children::iterator edge;  // among its parent's
  std::string salt;         // a root's

  // A node that leaves the device's tree while a lease knows it keeps its ids, and its parent.
  bool is_removed = false;
  Ref<TokenNode> kept_parent;
};

// Calls `visit(first token, ids)` for the known ids in a range, from the last stretch to the first.
void each_stretch(const KnownIds& known, int64_t from, int64_t to, auto visit) {
  if (int64_t first = std::max(from, known.in_tree); first < std::min(to, known.size())) {
    visit(first,
          std::span(known.rest).subspan(first - known.in_tree, std::min(to, known.size()) - first));
  }
  to = std::min(to, known.in_tree);
  for (auto* node = static_cast<const TokenNode*>(known.place.get()); from < to;
       node = node->parent) {
    int64_t start = node->first_token();
    if (start >= to) continue;
    int64_t first = std::max(from, start);
    visit(first, std::span(node->tokens).subspan(first - start, to - first));
    to = first;
  }
}

inline std::vector<int64_t> all_of(const KnownIds& known) {
  std::vector<int64_t> ids(known.size());
  each_stretch(known, 0, known.size(),
               [&](int64_t at, auto part) { std::ranges::copy(part, ids.begin() + at); });
  return ids;
}

// The first `pages` of some sequence, which end in `node`. Null if no such salt is known.
struct Prefix {
  TokenNode* node = nullptr;
  int64_t pages = 0;

  Prefix first(int64_t count) const {
    TokenNode* at = node;
    while (at && at->parent && at->from >= count) at = at->parent;
    return {at, count};
  }
};

class History;

class TokenTree {
 public:
  TokenTree(int64_t page_size, Tier tier);
  TokenTree(const TokenTree&) = delete;

  Prefix root(const std::string& salt) const;
  // Goes on along `ids` for as long as they are known, and `pages` at most.
  Prefix walk(Prefix from, TokenIds ids, int64_t pages) const;
  // Goes on from where a walk ended, with pages that have no units as yet. With `apart`, they get a
  // node of their own.
  Prefix grow(Prefix known, TokenIds ids, int64_t pages, const std::string& salt,
              bool apart = false);
  // Removes the node, and then its ancestors, for as long as they keep nothing for anyone.
  void prune(TokenNode* node);
  void clear();
  void forget(const std::string& salt);
  // Whether new pages may become one item of eviction with those before them.
  bool may_join(Visit earlier, Visit later) const;
  // Tells of every page that it has, for a reader who lost track.
  void announce() const;
  // Parents come before their children.
  template <class Visit>
  void each_node(Visit visit) const {
    std::vector<const TokenNode*> waiting;
    for (auto& [salt, root] : roots_) waiting.push_back(root);
    while (!waiting.empty()) {
      const TokenNode& node = *waiting.back();
      waiting.pop_back();
      for (auto [key, child] : node.children) waiting.push_back(child);
      visit(node);
    }
  }

  const int64_t page_size;
  CacheEvents* events = nullptr;
  std::unique_ptr<History> history;  // null if it evicts by recency alone

 protected:
  ~TokenTree();

  virtual TokenNode* new_node() const = 0;
  virtual void attached(TokenNode&) {}
  // What `tail` keeps for the pages before `head.to` goes to `head`.
  virtual void split_contents(TokenNode& head, TokenNode& tail) = 0;
  virtual void cut_contents(TokenNode& node, int64_t page) = 0;
  virtual bool is_empty(const TokenNode& node) const = 0;

  TokenNode& split(TokenNode& node, int64_t page);
  // Forgets a leaf's pages from `page` on. Returns the node that now ends there.
  TokenNode& cut(TokenNode& node, int64_t page);
  void remove_below(TokenNode& node);

 private:
  uint64_t key_of(const int64_t* first_page) const;
  TokenNode* child(const TokenNode& parent, const int64_t* first_page) const;
  Ref<TokenNode> make_node();
  void attach(TokenNode& node, TokenNode& parent);
  bool is_known_to_a_lease(const TokenNode& node) const {
    return tier_ == Tier::device && node.refs > 1;
  }
  void clear(TokenNode& root);
  void truncate(TokenNode& node, int64_t page);
  void remove(TokenNode& leaf);
  void hash_from(TokenNode& node, int64_t page) const;
  void announce(const TokenNode& node, int64_t page) const;

  const Tier tier_;
  std::map<std::string, TokenNode*> roots_;
  uint64_t serial_ = 0;
};

}  // namespace kvpool::core
