#pragma once

#include <cstdlib>
#include <memory>

namespace kvpool::core {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
template <class T>
using Zeroed = std::unique_ptr<T[], Free>;

// A large array, of which the system maps only the parts that are used.
template <class T>
Zeroed<T> zeroed(size_t count) {
  Zeroed<T> array(static_cast<T*>(std::calloc(count, sizeof(T))));
  if (!array) throw std::bad_alloc();
  return array;
}

}  // namespace kvpool::core
