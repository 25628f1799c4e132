// A module of its own, so that kvpool builds without nvcc and a CPU user never loads CUDA.
#include <nanobind/nanobind.h>

#include "backends/cuda_driver.h"

NB_MODULE(_cuda, module) {
  using namespace kvpool::backends;
  using Shared = std::shared_ptr<Driver>;
  module.attr("RUNTIME_VERSION") = cuda_runtime_version();
  module.attr("ARCHITECTURES") = KVPOOL_CUDA_ARCHITECTURES;
  module.def("device_count", cuda_device_count);
  module.def("open", [](int device) {
    return nanobind::capsule(new Shared(open_cuda(device)),
                             [](void* driver) noexcept { delete static_cast<Shared*>(driver); });
  });
}
