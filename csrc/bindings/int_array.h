#pragma once

#include "bindings/handles.h"

namespace kvpool::bindings {

#define KVPOOL_INTS "Sequence[int] | NDArray[Any] | torch.Tensor"

// Ints from a list or from any integer array. A contiguous int64 array is read in place.
class IntArray {
 public:
  // With `wrap_unsigned`, a list may have ints from 2**63 up too, which keep their 64 bits.
  // Only those from `from` to `to` are read, as far as there are any.
  IntArray(nb::handle ids, const char* name, bool wrap_unsigned = false, int64_t from = 0,
           int64_t to = INT64_MAX);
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

  int64_t from_, to_;
  Buffer buffer_;
  std::vector<int64_t> copy_;
  std::span<const int64_t> ids_;
};

}  // namespace kvpool::bindings
