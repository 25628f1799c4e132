// A ledger's devices: their queues, and fences on them.
#include "backends/cpu_queue.h"
#include "backends/stream_queue.h"
#include "bindings/classes.h"

namespace kvpool::bindings {
namespace {

template <class Result, class... Arguments>
Result call(nb::handle function, Arguments... arguments) {
  nb::error_scope in_flight;  // strict mode has work to queue in destructors too
  return nb::cast<Result>(function(arguments...));
}

struct Fence {
  std::vector<backends::Mark> marks;
};

Fence fence(LedgerHandle& self) {
  Fence fence;
  for (auto& [device, queue] : self.queues) {
    if (backends::Mark mark = queue->mark()) fence.marks.push_back(mark);
  }
  return fence;
}

}  // namespace

std::shared_ptr<backends::Queue> LedgerHandle::queue(int device) {
  if (auto found = queues.find(device); found != queues.end()) return found->second;
  // `ask` is a function of torch's C core. It runs no Python code, so the books may call it.
  nb::object backend = python("kvpool._devices", "backend")(device);
  nb::object driver = backend[0];
  nb::handle ask = nb::object(backend[1]).release();
  std::shared_ptr<backends::Queue> made;
  if (driver.is_none()) {
    made = std::make_shared<backends::CpuQueue>([ask] { return call<int>(ask); });
  } else {
    made = std::make_shared<backends::StreamQueue>(
        *static_cast<std::shared_ptr<backends::Driver>*>(nb::cast<nb::capsule>(driver).data()),
        [ask, device] { return call<backends::Stream>(ask, device); });
  }
  return queues.try_emplace(device, std::move(made)).first->second;
}

void LedgerHandle::back(std::unique_ptr<backends::HostMemory>& memory, int64_t bytes) {
  for (auto& [device, queue] : queues) {
    if (!memory) memory = std::make_unique<backends::HostMemory>(bytes);
    if (queue->driver()) memory->lock(queue->driver());
  }
}

void LedgerHandle::report_dropped_writes() {
  for (auto& [device, queue] : queues) {
    if (!queue->take_dropped()) continue;
    core::bad_argument("an earlier write or move on cuda:", device,
                       " had locations outside its pool; those tokens were not written");
  }
}

void bind_fence(nb::module_& module, nb::class_<LedgerHandle> ledger) {
  exported(nb::class_<Fence>(module, "Fence", "A point in kvpool's device work."))
      .def(
          "wait",
          [](const Fence& self, nb::handle stream) {
            if (self.marks.empty()) return;
            auto handle =
                nb::cast<backends::Stream>(python("kvpool._devices", "stream_handle")(stream));
            for (const backends::Mark& mark : self.marks) mark->hold_back(handle);
          },
          "stream"_a = nb::none(),
          "Makes later work on a torch stream (by default the current one) wait for this point.")
      .def(
          "synchronize",
          [](const Fence& self) {
            nb::gil_scoped_release unlocked;
            for (const backends::Mark& mark : self.marks) mark->synchronize();
          },
          "Blocks until the device has passed this point.");
  ledger.def("fence", fence, "A Fence behind kvpool's device work so far.");
}

}  // namespace kvpool::bindings
