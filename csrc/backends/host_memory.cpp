#include "backends/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/base/text.h"

namespace kvpool::backends {

HostMemory::HostMemory(int64_t bytes, int64_t chunk_bytes)
    : bytes_(bytes), chunk_bytes_(chunk_bytes) {
  if (bytes == 0) return;
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    const char* why = std::strerror(errno);
    throw OutOfMemory(core::text("cannot map ", bytes, " bytes of host memory: ", why));
  }
  madvise(mapped, bytes, MADV_HUGEPAGE);  // only a hint
  host_ = static_cast<std::byte*>(mapped);
}

HostMemory::~HostMemory() {
  wait_quietly(last_use);
  if (driver_) unlock(*driver_);
  if (host_) munmap(host_, bytes_);
}

void HostMemory::lock(std::shared_ptr<Driver> driver) {
  if (driver_) return;
  chunks_.reserve((bytes_ + chunk_bytes_ - 1) / chunk_bytes_);
  try {
    for (int64_t offset = 0; offset < bytes_; offset += chunk_bytes_) {
      chunks_.push_back(driver->lock(host(offset), std::min(chunk_bytes_, bytes_ - offset)));
    }
  } catch (const std::exception& error) {
    int64_t locked = std::ssize(chunks_) * chunk_bytes_;
    unlock(*driver);
    throw OutOfMemory(core::text("cannot page-lock ", bytes_, " bytes of host memory, only ",
                                 locked, ": ask for less, or free some memory (", error.what(),
                                 ")"));
  }
  driver_ = std::move(driver);
}

void HostMemory::unlock(Driver& driver) noexcept {
  for (size_t i = 0; i < chunks_.size(); ++i) driver.unlock(host(int64_t(i) * chunk_bytes_));
  chunks_.clear();
}

void wait_quietly(const Mark& mark) noexcept {
  try {
    if (mark) mark->synchronize();
  } catch (const std::exception&) {
  }
}

}  // namespace kvpool::backends
