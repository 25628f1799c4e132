#pragma once

#include "strict/prober.h"

namespace kvpool::strict {

// A worker's strict mode: a block must come back from the host with the bytes that it left with.
// Both checksums are taken on the device, so they cover the two copies as well as the stay.
class RoundTrips {
 public:
  struct Damage {
    int32_t host_block;
    core::Unit block;
    uint64_t saved_by, loaded_by;  // the plans' numbers
  };

  RoundTrips(const backends::PoolMemory& memory, int64_t host_blocks)
      : memory_(memory), saved_(host_blocks), prober_(memory.queue()) {}

  // Before these blocks are copied to the host's from `first` on, and after they came from there.
  void leaving(core::Units blocks, int32_t first, uint64_t plan);
  void returned(core::Units blocks, int32_t first, uint64_t plan);
  // What is known by now, or with `wait` all.
  std::vector<Damage> take(bool wait);

 private:
  struct Saved {
    uint64_t sum = 0, plan = 0;
  };

  void checksum(core::Units blocks, int32_t first, auto visit);

  const backends::PoolMemory& memory_;
  std::vector<Saved> saved_;  // by host block
  std::vector<Damage> damage_;
  Prober prober_;
};

}  // namespace kvpool::strict
