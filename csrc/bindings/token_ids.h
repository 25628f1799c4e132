#pragma once

#include "bindings/handles.h"
#include "core/prefix_tree.h"

namespace kvpool::bindings {

// Token ids from a list or from any integer array. A contiguous int64 array is read in place.
class TokenIdsArgument {
 public:
  explicit TokenIdsArgument(nb::handle ids);
  TokenIdsArgument(const TokenIdsArgument&) = delete;

  core::TokenIds operator*() const { return ids_; }

 private:
  struct Buffer : Py_buffer {
    Buffer() : Py_buffer{} {}
    ~Buffer() { PyBuffer_Release(this); }
  };

  void read_buffer();
  template <class T>
  void widen();

  Buffer buffer_;
  std::vector<int64_t> copy_;
  core::TokenIds ids_;
};

}  // namespace kvpool::bindings
