// A hash of token ids that is fast, the same on every machine, and can be taken in parts.
#pragma once

#include <cstdint>
#include <span>

namespace kvpool::core {

// SplitMix64's last steps.
constexpr uint64_t scramble(uint64_t value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

// Of ids that begin at token `first` of a sequence. The sums of neighbouring ranges add up.
uint64_t keyed_sum(std::span<const int64_t> ids, int64_t first);

}  // namespace kvpool::core
