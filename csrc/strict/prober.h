#pragma once

#include <deque>
#include <functional>

#include "backends/pool_memory.h"

namespace kvpool::strict {

// Of a probe, in bytes of a check's budget, so that tiny units cannot make a check long.
inline constexpr int64_t kLeastCost = 256;

// Runs probes on one device and hands their results back in order, without ever waiting for it.
class Prober {
 public:
  using Results = std::span<const uint64_t>;
  static constexpr size_t kMostProbes = 4096;  // in one launch

  explicit Prober(backends::Queue& queue);
  ~Prober() { backends::wait_quietly(queue_.mark()); }

  kernels::Reading checksum_of(const backends::HostMemory& host, int64_t offset,
                               int64_t bytes) const {
    std::byte* address = queue_.driver() ? host.device(offset) : host.host(offset);
    return {address, 0, 0, int32_t(bytes), kernels::Reading::Read::checksum, 0, false, 0};
  }

  // Probes of a pool's units, or raw ones of a store. `done` may run before this returns.
  void run(const backends::PoolMemory* pool, backends::HostMemory* store,
           std::span<const kernels::Reading> probes, std::function<void(Results)> done);
  // Calls `done` for the launches that have finished, or with `wait` for all.
  void collect(bool wait);

 private:
  struct Pending {
    std::shared_ptr<backends::HostMemory> buffer;
    Results results;
    backends::Mark mark;
    std::function<void(Results)> done;
  };

  uint64_t* reserve(size_t count);

  backends::Queue& queue_;
  const std::vector<uint64_t> zeros_;
  // Sums are made on the device and copied back: not every system has atomics on host memory.
  std::shared_ptr<std::byte> sums_;
  std::vector<std::shared_ptr<backends::HostMemory>> buffers_;  // the one being filled is last
  size_t used_ = 0;
  std::deque<Pending> pending_;
};

}  // namespace kvpool::strict
