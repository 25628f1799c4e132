#pragma once

#include "bindings/handles.h"

namespace kvpool::bindings {

// Ints from a list or from any integer array. A contiguous int64 array is read in place.
class IntArray {
 public:
  explicit IntArray(nb::handle ids, const char* name);
  IntArray(const IntArray&) = delete;

  std::span<const int64_t> operator*() const { return ids_; }

 private:
  struct Buffer : Py_buffer {
    Buffer() : Py_buffer{} {}
    ~Buffer() { PyBuffer_Release(this); }
  };

  void read_buffer(const char* name);
  template <class T>
  void widen();

  Buffer buffer_;
  std::vector<int64_t> copy_;
  std::span<const int64_t> ids_;
};

}  // namespace kvpool::bindings
