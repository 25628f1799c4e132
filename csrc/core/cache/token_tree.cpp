#include "core/cache/token_tree.h"

#include <cstring>
#include <utility>

#include "core/base/digest.h"
#include "core/cache/history.h"

namespace kvpool::core {
namespace {

bool same(const int64_t* a, const int64_t* b, int64_t count) {
  return std::memcmp(a, b, count * sizeof(int64_t)) == 0;
}

int64_t equal_pages(const int64_t* a, const int64_t* b, int64_t pages, int64_t page_size) {
  // memcmp is fast but does not say where it stopped, so it goes block by block.
  constexpr int64_t kBlock = 512;
  int64_t count = pages * page_size, at = 0;
  while (at < count && same(a + at, b + at, std::min(kBlock, count - at))) at += kBlock;
  if (at >= count) return pages;
  return (std::mismatch(a + at, a + count, b + at).first - a) / page_size;
}

// The hash of the page before this one of the node's, unless it is the sequence's first.
std::optional<uint64_t> hash_before(const TokenNode& node, int64_t page) {
  if (page > node.from) return node.hashes[page - node.from - 1];
  return page ? std::optional(node.parent->hashes.back()) : std::nullopt;
}

}  // namespace

// Without recursion, as below.
TokenNode::~TokenNode() {
  for (Ref<TokenNode> above = std::move(kept_parent); above && above->refs == 1;)
    above = std::move(above->kept_parent);
}

TokenTree::TokenTree(int64_t page_size, Tier tier) : page_size(page_size), tier_(tier) {}
TokenTree::~TokenTree() = default;

Prefix TokenTree::root(const std::string& salt) const {
  auto found = roots_.find(salt);
  return {found == roots_.end() ? nullptr : found->second};
}

Prefix TokenTree::walk(Prefix at, TokenIds ids, int64_t pages) const {
  while (at.node && at.pages < pages) {
    const int64_t* rest = ids.from(at.pages * page_size);
    TokenNode* node = at.pages < at.node->to ? at.node : child(*at.node, rest);
    if (!node) break;
    const int64_t* known = node->tokens.data() + (at.pages - node->from) * page_size;
    at = {node,
          at.pages + equal_pages(rest, known, std::min(node->to, pages) - at.pages, page_size)};
    if (at.pages < node->to) break;
  }
  return at;
}

Prefix TokenTree::grow(Prefix known, TokenIds ids, int64_t pages, const std::string& salt,
                       bool apart) {
  if (known.pages == pages) return known;
  TokenNode* node = known.node;
  if (!node) {
    Ref<TokenNode> root = make_node();
    root->salt = salt;
    if (history) root->sum = history->seed(salt);
    ++(node = roots_[salt] = root.get())->refs;
  }
  TokenNode* parted = known.pages < node->to ? node : nullptr;
  if (parted) node = &split(*node, known.pages);
  // A leaf just gets longer, so that inserting chunk by chunk builds no chain, until moving its ids
  // to a larger buffer would be a pause.
  bool has_room =
      !apart && node->parent && node->children.empty() && node->tokens.size() < (1 << 15);
  Ref<TokenNode> grown = has_room ? node : make_node();
  // The ids are most of the books, so they get less room to grow into than a vector would give.
  size_t had = grown->tokens.size(), wanted = had + (pages - known.pages) * page_size;
  if (wanted > grown->tokens.capacity()) grown->tokens.reserve(wanted + had / 8);
  grown->tokens.insert(grown->tokens.end(), ids.from(known.pages * page_size),
                       ids.from(pages * page_size));
  grown->to = pages;
  if (grown.get() != node) attach(*grown, *node);
  if (history) history->grew(*grown, known.pages);
  if (events) hash_from(*grown, known.pages), announce(*grown, known.pages);
  prune(parted);  // the windows that it kept may all lie before the split
  return {grown.get(), pages};
}

void TokenTree::prune(TokenNode* node) {
  while (node && node->children.empty() && is_empty(*node))
    remove(*std::exchange(node, node->parent));
}

void TokenTree::clear() {
  CacheEvents* told = std::exchange(events, nullptr);
  while (!roots_.empty()) clear(*roots_.begin()->second);
  if ((events = told)) events->add({CacheEvent::Kind::cleared, tier_});
  if (history) history->clear();
}

void TokenTree::forget(const std::string& salt) {
  if (TokenNode* top = root(salt).node) clear(*top);
  if (history) history->forget(salt);
}

bool TokenTree::may_join(Visit earlier, Visit later) const {
  return earlier == later || (earlier.is_late() && later.is_late()) || !history ||
         !history->returns.has_evidence();
}

void TokenTree::clear(TokenNode& root) {
  if (history) history->is_forgetting = true;
  remove_below(root);
  remove(root);
  if (history) history->is_forgetting = false;
}

uint64_t TokenTree::key_of(const int64_t* first_page) const {
  Digest hash;
  for (int64_t i = 0; i < page_size; ++i) hash.mix(first_page[i]);
  return hash.value();
}

TokenNode* TokenTree::child(const TokenNode& parent, const int64_t* first_page) const {
  if (parent.children.empty()) return nullptr;
  uint64_t key = key_of(first_page);
  for (auto edge = parent.children.lower_bound(key);
       edge != parent.children.end() && edge->first == key; ++edge) {
    if (same(edge->second->tokens.data(), first_page, page_size)) return edge->second;
  }
  return nullptr;
}

Ref<TokenNode> TokenTree::make_node() {
  Ref<TokenNode> node = new_node();
  node->serial = ++serial_;
  return node;
}

void TokenTree::attach(TokenNode& node, TokenNode& parent) {
  node.edge = parent.children.emplace(key_of(node.tokens.data()), &node);
  node.refs += !node.parent;  // the tree's own
  node.parent = &parent;
  node.root = parent.root;
  node.from = parent.to;
  attached(node);
}

// Moves a node's pages before `page` to a new parent, and returns that.
TokenNode& TokenTree::split(TokenNode& tail, int64_t page) {
  Ref<TokenNode> head = make_node();
  auto middle = tail.tokens.begin() + (page - tail.from) * page_size;
  head->tokens.assign(tail.tokens.begin(), middle);
  head->to = page;
  if (history) history->split(*head, tail);
  tail.tokens = std::vector(middle, tail.tokens.end());
  if (events) {
    head->hashes.assign(tail.hashes.begin(), tail.hashes.begin() + (page - tail.from));
    tail.hashes = std::vector(tail.hashes.begin() + (page - tail.from), tail.hashes.end());
  }
  split_contents(*head, tail);
  tail.parent->children.erase(tail.edge);
  attach(*head, *tail.parent);
  attach(tail, *head);
  return *head;
}

TokenNode& TokenTree::cut(TokenNode& node, int64_t page) {
  if (page == node.to) return node;
  if (!is_known_to_a_lease(node)) return truncate(node, page), node;
  // The lease keeps it whole, and the tree goes on with a copy, which later cuts need not spare.
  TokenNode& parent = *node.parent;
  if (page == node.from) return remove(node), parent;
  TokenNode& copy = split(node, page);
  remove(node);
  node.tokens.insert(node.tokens.begin(), copy.tokens.begin(), copy.tokens.end());
  node.from = copy.from;
  node.kept_parent = node.parent = &parent;
  return copy;
}

void TokenTree::truncate(TokenNode& node, int64_t page) {
  cut_contents(node, page);
  if (events && page < node.to) {
    // From the last page back, so that no page goes before one that follows it.
    events->add({CacheEvent::Kind::removed,
                 tier_,
                 {node.hashes.rbegin(), node.hashes.rbegin() + (node.to - page)}});
    node.hashes.resize(page - node.from);
  }
  while (!node.marks.empty() && node.marks.back().page > page) node.marks.pop_back();
  node.to = page;
  node.tokens.resize((page - node.from) * page_size);
  if (node.tokens.size() < node.tokens.capacity() / 4) node.tokens.shrink_to_fit();
  ++node.version;
}

// Without recursion: a tree can be as deep as a sequence has pages.
void TokenTree::remove_below(TokenNode& top) {
  for (TokenNode* node = &top; !top.children.empty();) {
    while (!node->children.empty()) node = node->children.begin()->second;
    remove(*std::exchange(node, node->parent));
  }
}

void TokenTree::remove(TokenNode& leaf) {
  bool is_kept = is_known_to_a_lease(leaf);
  std::vector<int64_t> tokens = std::move(leaf.tokens);
  int64_t to = leaf.to;
  truncate(leaf, leaf.from);
  leaf.is_removed = true;
  if (is_kept) leaf.tokens = std::move(tokens), leaf.to = to, leaf.kept_parent = leaf.parent;
  if (leaf.parent) {
    leaf.parent->children.erase(leaf.edge);
  } else {
    roots_.erase(leaf.salt);
  }
  Ref<TokenNode>::unref(leaf);
}

void TokenTree::hash_from(TokenNode& node, int64_t page) const {
  uint64_t hash = hash_before(node, page).value_or(salt_hash(node.root->salt));
  for (; page < node.to; ++page) {
    auto ids = std::span(node.tokens).subspan((page - node.from) * page_size, page_size);
    node.hashes.push_back(hash = page_hash(hash, ids));
  }
}

void TokenTree::announce(const TokenNode& node, int64_t page) const {
  events->add({CacheEvent::Kind::stored,
               tier_,
               {node.hashes.begin() + (page - node.from), node.hashes.end()},
               hash_before(node, page),
               {node.tokens.begin() + (page - node.from) * page_size, node.tokens.end()},
               node.root->salt});
}

void TokenTree::announce() const {
  events->add({CacheEvent::Kind::cleared, tier_});
  each_node([this](const TokenNode& node) {
    if (node.parent) announce(node, node.from);
  });
}

}  // namespace kvpool::core
