#include "core/base/keyed_sum.h"

#include <algorithm>
#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvpool::core {
namespace {

constexpr auto kKeys = [] {
  std::array<uint64_t, 512> keys = {};
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = scramble(i + 1) | uint64_t{1} << 32;
  return keys;
}();

// NH, as in UMAC: each keyed id's two halves are multiplied.
uint64_t sum_plainly(const int64_t* ids, const uint64_t* keys, size_t count) {
  uint64_t sum = 0;
  for (size_t i = 0; i < count; ++i) {
    uint64_t word = uint64_t(ids[i]) ^ keys[i];
    sum += (word & UINT32_MAX) * (word >> 32);
  }
  return sum;
}

#ifdef __x86_64__
// The same, five times as fast as what a compiler makes of that.
[[gnu::target("avx2")]] uint64_t sum_widely(const int64_t* ids, const uint64_t* keys,
                                            size_t count) {
  __m256i sums = _mm256_setzero_si256();
  size_t at = 0;
#pragma GCC unroll 4
  for (; at + 4 <= count; at += 4) {
    __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(ids + at)) ^
                    _mm256_loadu_si256(reinterpret_cast<const __m256i*>(keys + at));
    sums = _mm256_add_epi64(sums, _mm256_mul_epu32(words, _mm256_srli_epi64(words, 32)));
  }
  return uint64_t(sums[0]) + uint64_t(sums[1]) + uint64_t(sums[2]) + uint64_t(sums[3]) +
         sum_plainly(ids + at, keys + at, count - at);
}
#endif

uint64_t sum_of(const int64_t* ids, const uint64_t* keys, size_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return sum_widely(ids, keys, count);
#endif
  return sum_plainly(ids, keys, count);
}

}  // namespace

uint64_t keyed_sum(std::span<const int64_t> ids, int64_t first) {
  uint64_t sum = 0;
  for (size_t key = first % kKeys.size(), count; !ids.empty(); ids = ids.subspan(count), key = 0) {
    count = std::min(ids.size(), kKeys.size() - key);
    sum += sum_of(ids.data(), kKeys.data() + key, count);
  }
  return sum;
}

}  // namespace kvpool::core
