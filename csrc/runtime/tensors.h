#pragma once

#include "backends/anchors.h"
#include "backends/cpu_queue.h"
#include "backends/stream_queue.h"

namespace kvpool::runtime {

// Memory on one device, which the front end keeps alive for as long as it is in use here.
struct Tensors {
  int device;                                // -1 for the CPU
  std::shared_ptr<backends::Driver> driver;  // null for the CPU
  std::function<uintptr_t()> ask;            // the current stream, or the CPU's threads
  std::vector<kernels::Plane> planes;
  backends::Anchors anchors;

  std::shared_ptr<backends::Queue> make_queue() const {
    if (driver) return std::make_shared<backends::StreamQueue>(driver, ask);
    return std::make_shared<backends::CpuQueue>(ask);
  }
};

}  // namespace kvpool::runtime
