#pragma once

#include <cstring>
#include <functional>

#include "backends/queue.h"

namespace kvpool::backends {

// Runs each kernel before it returns, on several threads when it is large.
class CpuQueue final : public Queue {
 public:
  // `threads` is asked before each large kernel.
  explicit CpuQueue(std::function<int()> threads) : threads_(std::move(threads)) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  }
  volatile uint32_t* dropped_flag() override { return &dropped_; }
  int64_t tile_bytes() const override { return 256 << 10; }

 private:
  void after(const Event& other_device) override { other_device.synchronize(); }
  const void* stage(const void* host, size_t) override { return host; }
  void launch(const kernels::Kernel& kernel) override;
  void upload(void* to, const void* host, size_t bytes) override { std::memcpy(to, host, bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

  std::function<int()> threads_;
  uint32_t dropped_ = 0;
};

}  // namespace kvpool::backends
