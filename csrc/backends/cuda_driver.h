#pragma once

#include <memory>

#include "backends/driver.h"

namespace kvpool::backends {

// Both throw std::runtime_error with CUDA's own reason when there is no usable GPU.
int cuda_device_count();
std::shared_ptr<Driver> open_cuda(int device);

// As CUDART_VERSION spells it: 13000 for 13.0.
int cuda_runtime_version();

}  // namespace kvpool::backends
