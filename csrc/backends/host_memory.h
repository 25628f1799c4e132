#pragma once

#include <vector>

#include "backends/event.h"
#include "core/pools/store.h"

namespace kvpool::backends {

// Host memory of an exact size (torch would round a page-locked block up to a power of two).
class HostMemory : public core::StoreMemory {
 public:
  // Locking hundreds of gigabytes in one call fails, so it goes chunk by chunk.
  static constexpr int64_t kChunkBytes = int64_t{1} << 30;

  explicit HostMemory(int64_t bytes, int64_t chunk_bytes = kChunkBytes);
  HostMemory(const HostMemory&) = delete;
  ~HostMemory();

  // Does nothing if it is locked already. On failure no chunk stays locked.
  void lock(std::shared_ptr<Driver> driver);
  bool locked() const { return bool(driver_); }

  int64_t size() const { return bytes_; }
  std::byte* host(int64_t offset = 0) const { return host_ + offset; }
  std::byte* device(int64_t offset = 0) const {
    return chunks_[offset / chunk_bytes_] + offset % chunk_bytes_;
  }
  // No copy may span two chunks.
  int64_t left_in_chunk(int64_t offset) const { return chunk_bytes_ - offset % chunk_bytes_; }

  // The latest work to touch it. Another device, and unmapping, must wait for that.
  Mark last_use;

 private:
  void unlock(Driver& driver) noexcept;

  std::byte* host_ = nullptr;
  int64_t bytes_, chunk_bytes_;
  std::shared_ptr<Driver> driver_;
  std::vector<std::byte*> chunks_;
};

// For destructors. A device that has failed runs nothing more, so its error can be ignored.
void wait_quietly(const Mark& mark) noexcept;

// Null until some pool has memory.
inline HostMemory* memory_of(const core::Store& store) {
  return static_cast<HostMemory*>(store.memory);
}

}  // namespace kvpool::backends
