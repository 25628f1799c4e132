#include "strict/round_trips.h"

namespace kvpool::strict {

// Calls `visit(host block, block, sum)` for each, once the device has got there.
void RoundTrips::checksum(core::Units blocks, int32_t first, auto visit) {
  for (size_t count; (count = std::min(blocks.size(), Prober::kMostProbes)); first += count) {
    std::vector<kernels::Reading> probes;
    for (core::Unit block : blocks.first(count))
      probes.push_back({nullptr, block, 0, 1, kernels::Reading::Read::checksum, 0, false, 0});
    prober_.run(&memory_, nullptr, probes, [probes, first, visit](Prober::Results sums) {
      for (size_t i = 0; i < sums.size(); ++i) visit(first + int32_t(i), probes[i].unit, sums[i]);
    });
    blocks = blocks.subspan(count);
  }
}

void RoundTrips::leaving(core::Units blocks, int32_t first, uint64_t plan) {
  checksum(blocks, first,
           [this, plan](int32_t at, core::Unit, uint64_t sum) { saved_[at] = {sum, plan}; });
}

void RoundTrips::returned(core::Units blocks, int32_t first, uint64_t plan) {
  checksum(blocks, first, [this, plan](int32_t at, core::Unit block, uint64_t sum) {
    if (sum != saved_[at].sum) damage_.push_back({at, block, saved_[at].plan, plan});
  });
}

std::vector<RoundTrips::Damage> RoundTrips::take(bool wait) {
  prober_.collect(wait);
  return std::exchange(damage_, {});
}

}  // namespace kvpool::strict
