#pragma once

#include <memory>

#include "backends/driver.h"

namespace kvpool::backends {

class Event {
 public:
  explicit Event(std::shared_ptr<Driver> driver)
      : driver_(std::move(driver)), event_(driver_->create_event()) {}
  Event(const Event&) = delete;
  ~Event() { driver_->destroy_event(event_); }

  void record(Stream stream) { driver_->record(event_, stream); }
  void hold_back(Stream stream) const { driver_->wait(event_, stream); }
  bool done() const { return driver_->done(event_); }
  void synchronize() const { driver_->synchronize(event_); }

 private:
  std::shared_ptr<Driver> driver_;
  void* event_;
};

// A point in a queue's work. Null stands for work that is already done.
using Mark = std::shared_ptr<const Event>;

}  // namespace kvpool::backends
