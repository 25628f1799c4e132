// What the machine can do, and what it has in use.
#include <malloc.h>
#include <nanobind/nanobind.h>

#include <cstring>
#include <thread>
#include <vector>

namespace {

void copy(uintptr_t to, uintptr_t from, size_t bytes, size_t threads) {
  auto share = [=](size_t i) {
    size_t start = bytes * i / threads, stop = bytes * (i + 1) / threads;
    std::memcpy(reinterpret_cast<void*>(to + start), reinterpret_cast<void*>(from + start),
                stop - start);
  };
  std::vector<std::jthread> helpers;
  for (size_t i = 1; i < threads; ++i) helpers.emplace_back(share, i);
  share(0);
}

size_t heap_bytes() {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

}  // namespace

void bind_machine(nanobind::module_& module) {
  module.def("copy", copy).def("heap_bytes", heap_bytes);
}
