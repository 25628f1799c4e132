// What a tier of a prefix cache learns of its traffic: which kinds of prefix come back, and when.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvpool::core {

// What is known of pages as a request leaves them in the cache.
struct Visit {
  uint8_t turn : 5 = 0;  // of its conversation, from 1; 0 if unknown
  uint8_t uses : 3 = 0;  // by requests after the one that computed these very pages
  uint8_t kind = 0;      // the class whose fate they are expected to share

  // What the request is like.
  struct Request {
    int64_t new_tokens;  // of its prompt, that no earlier one had
    uint32_t away;       // epochs since the rest was last used
  };
  Visit again(Request request) const;
  // Of the new pages that follow these.
  Visit continued(Request request) const;
  // Later turns are not told apart.
  bool is_late() const { return turn > 16; }
  bool operator==(const Visit&) const = default;
};

// Tokens *wait* from when they are let go until they come back, whether or not they stay cached.
// For each kind and age, this counts how many waited and how many came back. From that follow the
// hits that keeping a token would bring for each unit of time, its *worth*.
//
// Time is the traffic itself, in tokens that entered the tier. Only the four basic operations of
// IEEE arithmetic are used, so that every machine comes to the same numbers.
class Returns {
 public:
  using Epoch = uint32_t;
  enum class Outcome : uint8_t { none, hit, missed };  // the last two came back
  static constexpr int kKinds = 60;
  static constexpr int kEpochsInCapacity = 8;
  static constexpr Epoch kHorizon = 256;  // nothing is learned of older tokens

  // `stocks` are the kinds of memory that the tier evicts apart.
  Returns(int64_t capacity_in_tokens, size_t stocks);

  void advance(int64_t tokens) {
    for (until_tick_ -= tokens; until_tick_ <= 0; until_tick_ += epoch_tokens_) tick();
  }
  Epoch now() const { return now_; }

  // `cost` is in units of that stock. A window or a checkpoint adds cost, and no tokens.
  void begin_waiting(int kind, int64_t tokens, size_t stock, int64_t cost);
  void end_waiting(int kind, Epoch since, int64_t tokens, Outcome outcome);
  // They go on waiting.
  void evicted(int64_t tokens) { cached_ -= tokens; }
  // Once for each request of which any token came back, after `end_waiting`.
  void count_request() { ++requests_, ++recent_requests_; }
  // Whoever waits now will never be seen again.
  void forget_waiting();

  bool has_evidence() const;
  // Whether LRU would lately have hit clearly more, as just after the traffic has changed.
  bool is_behind_lru() const { return regret_ > bearable_regret(); }
  // Of the tokens that came back, the share that was still cached.
  double share_hit() const { return hit_ / (hit_ + missed_ + 1); }
  // For each unit of that stock.
  double worth(int kind, Epoch since, size_t stock);

 private:
  static constexpr int kAges = 18;
  using ByAge = std::array<double, kAges>;
  struct Kind {
    std::array<int64_t, kHorizon> by_epoch = {};  // who waits, as a ring
    std::array<int64_t, kAges> by_age = {};       // the same tokens
    ByAge waited = {}, came_back = {}, worth = {};
    double tokens = 0;
    std::vector<double> cost;
    Epoch learned_at = ~Epoch{0};
  };

  void compare_with_lru(Epoch since, int64_t tokens, bool hit);
  double bearable_regret() const { return double(epoch_tokens_) + 2 * doubt_; }
  void tick();
  void learn_of_all();
  void learn(int kind);

  const int64_t epoch_tokens_;
  int64_t until_tick_;
  Epoch now_ = 0, learned_at_ = ~Epoch{0};
  uint64_t used_ = 0;  // a bit for each kind
  int64_t requests_ = 0;
  double recent_requests_ = 0, hit_ = 0, missed_ = 0, doubt_ = 0;
  std::array<int64_t, kHorizon> by_epoch_ = {};  // of all kinds together
  int64_t cached_ = 0;                           // of those tokens
  double regret_ = 0;                            // LRU's recent hits, less the tier's own
  ByAge rate_ = {};                              // of all kinds together
  std::array<double, kKinds> group_factor_ = {};
  std::vector<Kind> kinds_;
};

}  // namespace kvpool::core
