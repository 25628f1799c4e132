#include "core/cache/history.h"

#include "core/base/keyed_sum.h"

namespace kvpool::core {
namespace {

// Marks begin this many tokens apart, and thin out until they are that many.
constexpr int64_t kLeastTokens = 32, kMostTokens = 512;
constexpr int64_t kGhostsForEachPage = 8;  // of the tier's capacity, at most

int64_t pages_in(int64_t tokens, int64_t page_size) {
  return std::bit_floor<uint64_t>(std::max<int64_t>(tokens / page_size, 1));
}

// Room for twice the marks of long prompts, as far back as anything is learned.
size_t buckets_for(int64_t pages, int64_t spacing) {
  int64_t wanted = 2 * pages / spacing * (Returns::kHorizon / Returns::kEpochsInCapacity);
  return std::clamp<int64_t>(std::min(wanted, kGhostsForEachPage * pages) / 8, 1, 1 << 24);
}

uint32_t short_hash(uint64_t hash) { return uint32_t(hash) | 1; }

}  // namespace

History::History(int64_t capacity, int64_t page_size, size_t stocks)
    : returns(capacity * page_size, stocks),
      page_size_(page_size),
      least_spacing_(pages_in(std::min(kLeastTokens, capacity * page_size / 64), page_size)),
      most_spacing_(pages_in(std::min(kMostTokens, capacity * page_size / 64), page_size)),
      bucket_count_(buckets_for(capacity, most_spacing_)),
      buckets_(zeroed<Bucket>(bucket_count_)) {}

size_t History::place_of(const std::string& salt) const {
  return salt_hash(salt) % generations_.size();
}

uint64_t History::seed(const std::string& salt) const {
  return scramble(salt_hash(salt) + generations_[place_of(salt)]);
}

void History::clear() {
  for (uint32_t& generation : generations_) ++generation;
  returns.forget_waiting();
}

// A power of two.
int64_t History::spacing(int64_t page) const {
  return std::clamp<int64_t>(std::bit_floor<uint64_t>(page) / 2, least_spacing_, most_spacing_);
}

// `ids` are those of `from_page` on.
uint64_t History::add(uint64_t sum, const int64_t* ids, int64_t from_page, int64_t to_page) const {
  return sum + keyed_sum({ids, size_t((to_page - from_page) * page_size_)}, from_page * page_size_);
}

uint64_t History::sum_at(const TokenNode& node, int64_t page) const {
  auto after = std::ranges::upper_bound(node.marks, page, {}, &TokenNode::Mark::page);
  auto [from, sum] = after == node.marks.begin() ? TokenNode::Mark{node.from, node.sum} : after[-1];
  return add(sum, node.tokens.data() + (from - node.from) * page_size_, from, page);
}

void History::grew(TokenNode& node, int64_t from) {
  if (from == node.from) node.sum = sum_at(*node.parent, from);
  returns.advance((node.to - from) * page_size_);
  if (next_mark(from) > node.to) return;
  if (node.marks.empty()) node.marks.reserve((node.to - from) / most_spacing_ + 8);
  uint64_t sum = sum_at(node, from);
  for (int64_t to; (to = next_mark(from)) <= node.to; from = to) {
    sum = scramble(add(sum, node.tokens.data() + (from - node.from) * page_size_, from, to));
    node.marks.push_back({to, sum});
  }
}

// Before `tail` gives up its ids.
void History::split(TokenNode& head, TokenNode& tail) const {
  head.sum = std::exchange(tail.sum, sum_at(tail, head.to));
  auto middle = std::ranges::upper_bound(tail.marks, head.to, {}, &TokenNode::Mark::page);
  head.marks.assign(tail.marks.begin(), middle);
  tail.marks.erase(tail.marks.begin(), middle);
}

History::Bucket& History::bucket_of(uint64_t hash) {
  return buckets_[(hash >> 32) * bucket_count_ >> 32];
}

void History::evicted(const TokenNode& node, int64_t from, int64_t to, Stamp& stamp) {
  if (!stamp.waiting || is_forgetting) return;
  int64_t tokens = std::min(stamp.waiting, (to - from) * page_size_);
  stamp.waiting -= tokens, returns.evicted(tokens);
  if (returns.now() - stamp.since >= Returns::kHorizon) return;
  auto first = std::ranges::upper_bound(node.marks, from, {}, &TokenNode::Mark::page);
  auto last = std::ranges::upper_bound(node.marks, to, {}, &TokenNode::Mark::page);
  for (auto [page, hash] : std::span(first, last)) __builtin_prefetch(&bucket_of(hash), 1);
  for (auto [page, hash] : std::span(first, last)) {
    auto oldest = std::ranges::max_element(bucket_of(hash).ghosts, {}, [this](Ghost ghost) {
      return ghost.hash ? age_of(ghost) : ~Returns::Epoch{0};
    });
    *oldest = {
        short_hash(hash), uint16_t(stamp.since), {stamp.visit.turn, stamp.visit.uses, stamp.kind}};
  }
}

History::Recalled History::recall(Prefix known, TokenIds ids, const std::string& salt) {
  Recalled found{known.pages};
  int64_t from = known.pages, pages = ids.size() / page_size_;
  if (next_mark(from) > pages) return found;
  uint64_t sum = known.node ? sum_at(*known.node, from) : seed(salt);
  // The table may have lost a ghost among others that it still has.
  for (int64_t to, missed = 0; missed < 3 && (to = next_mark(from)) <= pages; from = to) {
    sum = scramble(add(sum, ids.from(from * page_size_), from, to));
    auto& ghosts = bucket_of(sum).ghosts;
    Ghost* ghost = std::ranges::find(ghosts, short_hash(sum), &Ghost::hash);
    if (ghost == std::end(ghosts)) {
      ++missed;
      continue;
    }
    returns.end_waiting(ghost->visit.kind, returns.now() - age_of(*ghost),
                        spacing(to - 1) * page_size_, Returns::Outcome::missed);
    found = {to, ghost->visit, age_of(*ghost)};
    ghost->hash = missed = 0;
  }
  return found;
}

}  // namespace kvpool::core
