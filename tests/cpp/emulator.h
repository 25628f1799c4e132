#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>
#include <vector>

#include "backends/driver.h"

namespace kvpool::tests {

using backends::Stream;

struct DeviceFailure : std::runtime_error {
  DeviceFailure() : std::runtime_error("the emulated device failed") {}
};

// A GPU at its least helpful. Work runs only when something forces it, and then in the worst order
// that streams and events allow; a kernel's threads run one by one, shuffled.
class Emulator final : public backends::Driver {
 public:
  static constexpr Stream kAside = 100;           // the one stream that it creates
  static constexpr int64_t kDeviceBlocks = 1056;  // of threads, that fill an H100

  ~Emulator() override;

  // The caller's own work, such as a forward pass.
  void enqueue(Stream stream, std::function<void()> work);
  // Runs everything, the newest work first wherever there is a choice.
  void finish();
  // Runs one stream, and of the others only what it waits for.
  void finish(Stream stream) { force({stream, streams_[stream].queued}); }
  int64_t ran(Stream stream) { return streams_[stream].ran; }  // steps
  size_t locked_ranges() const { return locked_.size(); }

  int fail_in = 0;               // 1 fails the next call, 2 the one after; 0 for none
  Stream captured = ~Stream{0};  // launches on this stream go to `graph`
  std::vector<std::function<void()>> graph;
  int launches = 0, copies = 0, locks = 0, synchronizes = 0, events = 0;
  std::map<Stream, int64_t> widest_grid;  // in blocks of threads, as a real device would get it
  size_t lockable_bytes = SIZE_MAX;       // in one call

  void* allocate(size_t bytes) override;
  void deallocate(void* memory) noexcept override;
  std::byte* lock(std::byte* host, size_t bytes) override;
  void unlock(std::byte* host) noexcept override;
  void launch(const kernels::Kernel& kernel, Stream stream) override;
  void copy(void* to, const void* from, size_t bytes, Stream stream) override;
  bool capturing(Stream stream) override;
  Stream create_stream() override { return call(), kAside; }
  void destroy_stream(Stream) noexcept override {}
  void* create_event() override;
  void destroy_event(void* event) noexcept override;
  void record(void* event, Stream stream) override;
  void wait(void* event, Stream stream) override;
  bool done(void* event) override;
  void synchronize(void* event) override;

 private:
  // Reached once `stream` has run `count` steps. An event is one of these.
  struct Point {
    Stream stream = 0;
    int64_t count = 0;
  };
  struct Step {
    int64_t serial;
    Point after;
    std::function<void()> work;
  };
  struct Line {
    std::deque<Step> steps;
    int64_t queued = 0, ran = 0;
  };

  void call();
  void push(Stream stream, Point after, std::function<void()> work);
  bool reached(Point point) { return streams_[point.stream].ran >= point.count; }
  void force(Point point);
  bool in_one_lock(const void* start, size_t bytes) const;
  void check_host_memory(const kernels::Kernel& kernel) const;
  void run_grid(const kernels::Kernel& kernel);

  std::map<Stream, Line> streams_;
  std::map<uintptr_t, size_t> locked_;
  int64_t serial_ = 0, allocations_ = 0;
  std::mt19937 random_{1};
};

}  // namespace kvpool::tests
