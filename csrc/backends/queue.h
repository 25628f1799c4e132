#pragma once

#include <span>

#include "backends/host_memory.h"
#include "core/base/types.h"

namespace kvpool::backends {

// All of a ledger's work on one device, carried out in the order of the calls.
class Queue {
 public:
  virtual ~Queue() = default;

  // Null for the CPU, whose work is done when its call returns.
  virtual std::shared_ptr<Driver> driver() const { return nullptr; }
  virtual Mark mark() const { return nullptr; }
  // A queue of the same device whose work this one does not wait for.
  virtual Queue& aside() { return *this; }

  // Device memory that outlives the work queued on it.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;
  // A word that kernels can set and the host can read without waiting.
  virtual volatile uint32_t* dropped_flag() = 0;
  virtual volatile uint32_t* device_dropped_flag() { return dropped_flag(); }
  // Whether a kernel has skipped a location out of range since this was last asked.
  bool take_dropped() {
    volatile uint32_t* flag = dropped_flag();
    if (!*flag) return false;
    *flag = 0;
    return true;
  }

  // A good share of a copy for one team.
  virtual int64_t tile_bytes() const = 0;

  bool asleep = false;  // the device memory is somebody else's

 private:
  friend class Work;
  virtual void begin(bool /*capturable*/) {}
  virtual void after(const Event& other_device) = 0;
  virtual const void* stage(const void* host, size_t bytes) = 0;
  virtual void launch(const kernels::Kernel& kernel) = 0;
  virtual void upload(void* to, const void* host, size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void end() noexcept {}
};

// One call's work, on the caller's current stream and behind the queue's earlier work.
class Work {
 public:
  // Only `capturable` work, which stages nothing, may be recorded in a CUDA graph.
  explicit Work(Queue& queue, bool capturable = false) : queue_(queue) {
    if (queue_.asleep) core::used_asleep();
    queue_.begin(capturable);
  }
  Work(const Work&) = delete;
  ~Work() { queue_.end(); }

  void after(const Mark& mark) {
    if (mark) queue_.after(*mark);
  }
  // Where this work's kernels can read `values`, which the caller keeps until the Work ends.
  template <class T>
  const T* stage(std::span<const T> values) {
    return static_cast<const T*>(queue_.stage(values.data(), values.size_bytes()));
  }
  template <class K>
  void launch(const K& kernel) {
    if (kernel.items() > 0) queue_.launch(kernel);
  }
  template <class T>
  void upload(void* to, std::span<const T> values) {
    if (!values.empty()) queue_.upload(to, values.data(), values.size_bytes());
  }
  // By the copy engine, between the device and page-locked memory.
  void copy(void* to, const void* from, size_t bytes) { queue_.copy(to, from, bytes); }

 private:
  Queue& queue_;
};

}  // namespace kvpool::backends
