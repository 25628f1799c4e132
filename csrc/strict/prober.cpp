#include "strict/prober.h"

#include <algorithm>

namespace kvpool::strict {
namespace {

constexpr size_t kResultsInBuffer = 16 * Prober::kMostProbes;

}  // namespace

Prober::Prober(backends::Queue& queue)
    : queue_(queue), zeros_(kMostProbes), sums_(queue.allocate(kMostProbes * sizeof(uint64_t))) {
  reserve(0);
}

void Prober::run(const backends::PoolMemory* pool, backends::HostMemory* store,
                 std::span<const kernels::Reading> probes, std::function<void(Results)> done) {
  kernels::Inspect kernel{};
  int64_t longest = 0;
  for (const kernels::Reading& probe : probes) {
    longest = std::max<int64_t>(longest, probe.to - probe.from);
    kernel.total_bytes += (probe.to - probe.from) * (pool ? pool->token_bytes() : 1);
  }
  kernel.planes = pool ? pool->device_planes() : nullptr;
  kernel.plane_count = pool ? pool->plane_count() : 1;
  if (pool) longest = longest * pool->token_bytes() / kernel.plane_count;
  kernel.slices = longest / queue_.tile_bytes() + 1;
  kernel.probe_count = std::ssize(probes);
  kernel.results = reinterpret_cast<uint64_t*>(sums_.get());

  uint64_t* results = reserve(probes.size());
  {
    backends::Work work(queue_);
    if (store) work.after(store->last_use);
    work.upload(kernel.results, std::span(zeros_).first(probes.size()));
    kernel.probes = work.stage(probes);
    work.launch(kernel);
    work.copy(results, kernel.results, probes.size() * sizeof(uint64_t));
  }
  if (store) store->last_use = queue_.mark();
  pending_.push_back({buffers_.back(), {results, probes.size()}, queue_.mark(), std::move(done)});
  collect(false);
}

void Prober::collect(bool wait) {
  while (!pending_.empty()) {
    if (const backends::Mark& mark = pending_.front().mark) {
      if (wait) mark->synchronize();
      if (!mark->done()) return;
    }
    Pending finished = std::move(pending_.front());
    pending_.pop_front();
    finished.done(finished.results);
  }
}

uint64_t* Prober::reserve(size_t count) {
  if (buffers_.empty() || used_ + count > kResultsInBuffer) {
    auto idle =
        std::ranges::find_if(buffers_, [](auto& buffer) { return buffer.use_count() == 1; });
    if (idle == buffers_.end()) {
      auto buffer = std::make_shared<backends::HostMemory>(kResultsInBuffer * sizeof(uint64_t));
      if (queue_.driver()) buffer->lock(queue_.driver());
      buffers_.push_back(std::move(buffer));
    } else {
      std::rotate(idle, idle + 1, buffers_.end());
    }
    used_ = 0;
  }
  used_ += count;
  return reinterpret_cast<uint64_t*>(buffers_.back()->host()) + used_ - count;
}

}  // namespace kvpool::strict
