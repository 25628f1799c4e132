#include "emulator.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace kvpool::tests {
namespace {

constexpr int64_t kMostBlocks = 2;  // so few that teams must loop over items

}  // namespace

Emulator::~Emulator() {
  CHECK(locked_.empty());
  CHECK(allocations_ == 0);
  CHECK(events == 0);
}

void Emulator::call() {
  if (fail_in > 0 && --fail_in == 0) throw DeviceFailure();
}

void Emulator::push(Stream stream, Point after, std::function<void()> work) {
  if (stream == captured) FAIL_CHECK("only a launch may be captured");
  streams_[stream].steps.push_back({++serial_, after, std::move(work)});
  ++streams_[stream].queued;
}

void Emulator::enqueue(Stream stream, std::function<void()> work) {
  push(stream, {}, std::move(work));
}

void Emulator::force(Point point) {
  Line& line = streams_[point.stream];
  while (line.ran < point.count) {
    force(line.steps.front().after);
    line.steps.front().work();
    line.steps.pop_front();
    ++line.ran;
  }
}

void Emulator::finish() {
  for (;;) {
    Point next;
    int64_t newest = 0;
    for (auto& [stream, line] : streams_) {
      if (line.steps.empty()) continue;
      const Step& step = line.steps.front();
      if (step.serial < newest || !reached(step.after)) continue;
      newest = step.serial;
      next = {stream, line.ran + 1};
    }
    if (!newest) return;
    force(next);
  }
}

void* Emulator::allocate(size_t bytes) {
  call();
  ++allocations_;
  return std::memset(new std::byte[bytes], 0xdd, bytes);
}

void Emulator::deallocate(void* memory) noexcept {
  --allocations_;
  delete[] static_cast<std::byte*>(memory);
}

std::byte* Emulator::lock(std::byte* host, size_t bytes) {
  call();
  if (bytes > lockable_bytes) throw DeviceFailure();
  CHECK_FALSE(in_one_lock(host, 1));
  CHECK_FALSE(in_one_lock(host + bytes - 1, 1));
  ++locks;
  locked_[uintptr_t(host)] = bytes;
  return host;
}

void Emulator::unlock(std::byte* host) noexcept { CHECK(locked_.erase(uintptr_t(host)) == 1); }

bool Emulator::in_one_lock(const void* start, size_t bytes) const {
  auto range = locked_.upper_bound(uintptr_t(start));
  if (range == locked_.begin()) return false;
  --range;
  return uintptr_t(start) + bytes <= range->first + range->second;
}

// Checked when the work runs, so that memory unlocked too early is caught too.
void Emulator::check_host_memory(const kernels::Kernel& any) const {
  if (auto* kernel = std::get_if<kernels::CopyUnits>(&any)) {
    if (kernel->packed) CHECK(in_one_lock(kernel->packed, kernel->bytes()));
    if (kernel->units)
      CHECK(in_one_lock(kernel->units, (kernel->end - 1) / kernel->unit_bytes * 4 + 4));
  } else if (auto* kernel = std::get_if<kernels::FillTables>(&any)) {
    CHECK(in_one_lock(kernel->plans, kernel->rows * sizeof(core::RowPlan)));
    if (kernel->sent) CHECK(in_one_lock(kernel->sent, 4));
  } else if (auto* kernel = std::get_if<kernels::Inspect>(&any)) {
    CHECK(in_one_lock(kernel->probes, kernel->probe_count * sizeof(kernels::Reading)));
  } else {
    CHECK(in_one_lock(const_cast<uint32_t*>(std::get<kernels::CopyTokens>(any).dropped), 4));
  }
}

void Emulator::run_grid(const kernels::Kernel& any) {
  check_host_memory(any);
  std::visit(
      [this](const auto& kernel) {
        std::vector<int64_t> threads(kernels::blocks_for(kernel, kMostBlocks) *
                                     kernels::kBlockThreads);
        CHECK_FALSE(threads.empty());  // CUDA refuses an empty grid
        std::iota(threads.begin(), threads.end(), 0);
        std::shuffle(threads.begin(), threads.end(), random_);
        for (int64_t thread : threads) kernels::run_thread(kernel, thread, int64_t(threads.size()));
      },
      any);
}

void Emulator::launch(const kernels::Kernel& kernel, Stream stream) {
  call();
  ++launches;
  int64_t grid =
      std::visit([](auto& it) { return kernels::blocks_for(it, kDeviceBlocks); }, kernel);
  widest_grid[stream] = std::max(widest_grid[stream], grid);
  auto work = [this, kernel] { run_grid(kernel); };
  if (stream == captured) return graph.push_back(work);
  enqueue(stream, work);
}

void Emulator::copy(void* to, const void* from, size_t bytes, Stream stream) {
  call();
  ++copies;
  enqueue(stream, [=, this] {
    CHECK(in_one_lock(to, bytes) != in_one_lock(from, bytes));
    std::memcpy(to, from, bytes);
  });
}

bool Emulator::capturing(Stream stream) {
  call();
  return stream == captured;
}

void* Emulator::create_event() {
  call();
  ++events;
  return new Point;
}

void Emulator::destroy_event(void* event) noexcept {
  --events;
  delete static_cast<Point*>(event);
}

// Never fails: CUDA refuses to record only once the device runs nothing more.
void Emulator::record(void* event, Stream stream) {
  enqueue(stream, [] {});
  *static_cast<Point*>(event) = {stream, streams_[stream].queued};
}

void Emulator::wait(void* event, Stream stream) {
  call();
  push(stream, *static_cast<Point*>(event), [] {});
}

bool Emulator::done(void* event) {
  call();
  return reached(*static_cast<Point*>(event));
}

void Emulator::synchronize(void* event) {
  call();
  ++synchronizes;
  force(*static_cast<Point*>(event));
}

}  // namespace kvpool::tests
