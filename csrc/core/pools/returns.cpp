#include "core/pools/returns.h"

#include <algorithm>
#include <bit>

namespace kvpool::core {
namespace {

constexpr int64_t kEvidence = 128;       // requests that came back, before anything is concluded
constexpr double kKept = 1 - 1.0 / 256;  // of what it has counted, from one epoch to the next
constexpr double kRegretKept = 1 - 1.0 / 32;
// How many requests it takes to outweigh what is expected of all kinds at one age, of one kind, and
// of one kind at one age.
constexpr double kDoubtOfAll = 2, kDoubtOfKind = 2, kDoubtOfAge = 4;

// The first epoch of each age, which are about a third apart.
constexpr std::array<Returns::Epoch, 19> kAgeStarts = {0,  1,  2,  3,  4,  6,   8,   11,  15, 20,
                                                       27, 36, 48, 64, 85, 112, 148, 196, 256};
constexpr auto kAgeOf = [] {
  std::array<uint8_t, Returns::kHorizon> ages = {};
  for (size_t age = 0; age + 1 < kAgeStarts.size(); ++age)
    std::fill(ages.begin() + kAgeStarts[age], ages.begin() + kAgeStarts[age + 1], age);
  return ages;
}();

// Kinds come in groups, by the turn and by whether the pages are new. Within one, the first turns
// differ by how much the request added, and later ones by the conversation's rhythm.
constexpr int kShapes = 5, kMostTurns = 31, kMostUses = 7;

Visit classify(int turn, int uses, Visit::Request request) {
  int stage = turn <= 3 ? turn - 1 : turn <= 6 ? 3 : turn <= 16 ? 4 : 5, shape = 0;
  if (turn <= 3) {
    for (int64_t most = 256; request.new_tokens > most && shape < kShapes - 1; most *= 4) ++shape;
  } else {
    for (uint32_t most = 1; request.away > most && shape < kShapes - 1; most *= 3) ++shape;
  }
  return {uint8_t(std::min(turn, kMostTurns)), uint8_t(std::min(uses, kMostUses)),
          uint8_t((2 * stage + !uses) * kShapes + shape)};
}

// Not quite to zero, since subnormal numbers are slow.
void fade(double& count, double kept = kKept) { count = count * kept + 1e-30; }

void each_bit(uint64_t bits, auto visit) {
  for (; bits; bits &= bits - 1) visit(std::countr_zero(bits));
}

}  // namespace

Visit Visit::again(Request request) const { return classify(turn + 1, uses + 1, request); }

// What many requests go on from is a system prompt or a document, and each starts a conversation.
Visit Visit::continued(Request request) const {
  return classify(uses == kMostUses ? 1 : turn + 1, 0, request);
}

Returns::Returns(int64_t capacity_in_tokens, size_t stocks)
    : epoch_tokens_(std::max<int64_t>(capacity_in_tokens / kEpochsInCapacity, 1)),
      until_tick_(epoch_tokens_),
      kinds_(kKinds) {
  for (Kind& kind : kinds_) kind.cost.resize(stocks);
}

void Returns::begin_waiting(int index, int64_t tokens, size_t stock, int64_t cost) {
  Kind& kind = kinds_[index];
  used_ |= uint64_t{1} << index;
  kind.by_epoch[now_ % kHorizon] += tokens;
  by_epoch_[now_ % kHorizon] += tokens;
  cached_ += tokens;
  kind.by_age[0] += tokens;
  kind.tokens += double(tokens);
  kind.cost[stock] += double(cost);
}

void Returns::end_waiting(int index, Epoch since, int64_t tokens, Outcome outcome) {
  bool came_back = outcome != Outcome::none;
  if (came_back) (outcome == Outcome::hit ? hit_ : missed_) += double(tokens);
  if (came_back) compare_with_lru(since, tokens, outcome == Outcome::hit);
  if (outcome != Outcome::missed) cached_ -= tokens;
  if (now_ - since >= kHorizon) return;
  Kind& kind = kinds_[index];
  int age = kAgeOf[now_ - since];
  if (came_back) kind.came_back[age] += double(tokens);
  tokens = std::min(tokens, kind.by_epoch[since % kHorizon]);  // those of evicted pages are rough
  kind.by_epoch[since % kHorizon] -= tokens;
  by_epoch_[since % kHorizon] -= tokens;
  kind.by_age[age] -= tokens;
  // On average it has waited through half of this epoch.
  if (came_back) kind.waited[age] += double(tokens) / 2;
}

// LRU would have as many tokens as the tier has, and the youngest. The order within an epoch is not
// known, so the one at that edge counts for neither.
void Returns::compare_with_lru(Epoch since, int64_t tokens, bool hit) {
  int64_t younger = 0;
  for (Epoch age = 0; age < std::min(now_ - since, kHorizon) && younger <= cached_; ++age)
    younger += by_epoch_[(now_ - age) % kHorizon];
  if (hit && younger > cached_) regret_ = std::max(regret_ - double(tokens), -bearable_regret());
  if (!hit && younger + by_epoch_[since % kHorizon] <= cached_) regret_ += double(tokens);
}

void Returns::forget_waiting() {
  by_epoch_ = {};
  for (Kind& kind : kinds_) kind.by_epoch = {}, kind.by_age = {};
}

bool Returns::has_evidence() const { return requests_ >= kEvidence; }

void Returns::tick() {
  ++now_;
  fade(recent_requests_), fade(hit_), fade(missed_), fade(regret_, kRegretKept);
  by_epoch_[now_ % kHorizon] = 0;
  each_bit(used_, [this](int index) {
    Kind& kind = kinds_[index];
    for (int age = 0; age < kAges; ++age) {
      // Those of the youngest began, on average, halfway through the epoch.
      fade(kind.waited[age]), fade(kind.came_back[age]);
      kind.waited[age] += double(kind.by_age[age]) / (age ? 1 : 2);
    }
    for (int age = 0; age < kAges; ++age) {
      int64_t aged = kind.by_epoch[(now_ - kAgeStarts[age + 1]) % kHorizon];
      kind.by_age[age] -= aged;
      if (age + 1 < kAges) kind.by_age[age + 1] += aged;
    }
    kind.by_epoch[now_ % kHorizon] = 0;
    fade(kind.tokens);
    for (double& cost : kind.cost) fade(cost);
  });
}

// A request's tokens come back together, so evidence counts in requests, of the mean size.
void Returns::learn_of_all() {
  learned_at_ = now_;
  ByAge waited = {}, came_back = {};
  double total = 0;
  each_bit(used_, [&](int index) {
    for (int age = 0; age < kAges; ++age) {
      waited[age] += kinds_[index].waited[age];
      came_back[age] += kinds_[index].came_back[age];
      total += kinds_[index].came_back[age];
    }
  });
  doubt_ = (total + 1) / (recent_requests_ + 1);
  // An age of which little is known is like the one before, and somewhat less likely.
  double expected = (came_back[0] + doubt_) / (waited[0] + doubt_);
  for (int age = 0; age < kAges; ++age) {
    rate_[age] =
        (came_back[age] + kDoubtOfAll * doubt_) / (waited[age] + kDoubtOfAll * doubt_ / expected);
    expected = std::max(rate_[age] * 0.75, 1e-12);
  }
  std::array<double, kKinds / kShapes> seen = {}, foreseen = {};
  each_bit(used_, [&](int index) {
    for (int age = 0; age < kAges; ++age) {
      seen[index / kShapes] += kinds_[index].came_back[age];
      foreseen[index / kShapes] += kinds_[index].waited[age] * rate_[age];
    }
  });
  for (size_t group = 0; group < seen.size(); ++group)
    group_factor_[group] =
        (seen[group] + kDoubtOfKind * doubt_) / (foreseen[group] + kDoubtOfKind * doubt_);
}

// A kind is taken to be like its group, and each of its ages like the kind, until it shows
// otherwise.
void Returns::learn(int index) {
  if (learned_at_ != now_) learn_of_all();
  Kind& kind = kinds_[index];
  kind.learned_at = now_;
  double factor = group_factor_[index / kShapes], seen = 0, foreseen = 0;
  for (int age = 0; age < kAges; ++age)
    seen += kind.came_back[age], foreseen += kind.waited[age] * rate_[age] * factor;
  factor *= (seen + kDoubtOfKind * doubt_) / (foreseen + kDoubtOfKind * doubt_);
  ByAge rate, stays;
  for (int age = 0; age < kAges; ++age) {
    double expected = rate_[age] * factor, doubt = kDoubtOfAge * doubt_;
    rate[age] = expected * (kind.came_back[age] + doubt) / (kind.waited[age] * expected + doubt);
    stays[age] = 1 / (1 + rate[age] * (kAgeStarts[age + 1] - kAgeStarts[age]));
  }
  // The best of keeping it until any later age. From the oldest age back, each joins the stretches
  // after it for as long as those are worth more.
  struct Stretch {
    double hits, time, stays;
  };
  std::array<Stretch, kAges> after;
  for (int age = kAges, count = 0; age--;) {
    double time = stays[age] * (kAgeStarts[age + 1] - kAgeStarts[age]);
    Stretch own{time * rate[age], time, stays[age]};
    for (; count && after[count - 1].hits * own.time > own.hits * after[count - 1].time; --count) {
      const Stretch& next = after[count - 1];
      own = {own.hits + own.stays * next.hits, own.time + own.stays * next.time,
             own.stays * next.stays};
    }
    after[count++] = own;
    kind.worth[age] = own.hits / own.time;
  }
}

double Returns::worth(int index, Epoch since, size_t stock) {
  Kind& kind = kinds_[index];
  if (now_ - since >= kHorizon) return 0;
  if (kind.learned_at != now_) learn(index);
  return kind.worth[kAgeOf[now_ - since]] * kind.tokens / (kind.cost[stock] + 1e-9);
}

}  // namespace kvpool::core
