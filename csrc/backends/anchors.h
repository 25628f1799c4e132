#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace kvpool::backends {

// Notices when memory that the kernels know by its address has been moved by whoever allocated it.
// torch's `resize_` and `share_memory_` free a storage's bytes however many references it has.
class Anchors {
 public:
  // `record` is the allocator's own account of the block, and must outlive this. Its layout is not
  // ours to know, so the word is found by its value. If none has it, `ask` gives the block's
  // address at each check instead, which is slower.
  void add(std::span<const uintptr_t> record, std::function<uintptr_t()> ask) {
    uintptr_t address = ask();
    if (auto word = std::ranges::find(record, address); word != record.end()) {
      read_.push_back({&*word, address});
    } else {
      asked_.push_back({std::move(ask), address});
    }
  }

  void require_unmoved() const {
    for (auto [word, address] : read_) {
      if (*word != address) [[unlikely]]
        moved();
    }
    for (const auto& [ask, address] : asked_) {
      if (ask() != address) moved();
    }
  }

 private:
  [[noreturn]] static void moved() {
    throw std::runtime_error(
        "a tensor of this pool or its tables has moved to other memory, as by resize_(), out= or "
        "share_memory_(), and its address must stay fixed: to share a pool between processes, "
        "share the tensors first and give them to KVPool.over");
  }

  std::vector<std::pair<const uintptr_t*, uintptr_t>> read_;
  std::vector<std::pair<std::function<uintptr_t()>, uintptr_t>> asked_;
};

}  // namespace kvpool::backends
