#pragma once

#include <memory>
#include <vector>

#include "core/pools/pool.h"

namespace kvpool::core {

// Each pool's use over the ledger's whole life, sampled by `check`, in bounded memory: when it is
// full, every other sample goes and it samples half as often.
class Timeline {
 public:
  struct Sample {
    int64_t step, time;
    std::vector<Usage> pools;
  };

  void step(const std::vector<std::unique_ptr<Pool>>& pools) {
    if ((steps_++ & (stride_ - 1)) == 0) [[unlikely]] {
      sample(pools);
    }
  }
  int64_t steps() const { return steps_; }
  const std::vector<Sample>& samples() const { return samples_; }

 private:
  static constexpr size_t kMostSamples = 1024;

  [[gnu::noinline]] void sample(const std::vector<std::unique_ptr<Pool>>& pools) {
    if (samples_.size() == kMostSamples) {
      stride_ *= 2;
      std::erase_if(samples_, [this](const Sample& sample) { return sample.step % stride_; });
    }
    Sample sample{steps_ - 1, now(), {}};
    for (auto& pool : pools) sample.pools.push_back(pool->stock.usage());
    samples_.push_back(std::move(sample));
  }

  std::vector<Sample> samples_;
  int64_t steps_ = 0, stride_ = 1;
};

}  // namespace kvpool::core
