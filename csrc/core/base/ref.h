#pragma once

#include <utility>

namespace kvpool::core {

// Shares a record that has a `refs` field and a `dispose(T*)`. Not atomic: a ledger's lock
// covers its records.
template <class T>
class Ref {
 public:
  Ref() = default;
  Ref(T* record) : record_(record) {
    if (record_) ++record_->refs;
  }
  Ref(const Ref& other) : Ref(other.record_) {}
  Ref(Ref&& other) noexcept : record_(std::exchange(other.record_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(record_, other.record_);
    return *this;
  }
  ~Ref() {
    if (record_) unref(*record_);
  }

  static void unref(T& record) {
    if (--record.refs == 0) dispose(&record);
  }

  T* get() const { return record_; }
  T* operator->() const { return record_; }
  T& operator*() const { return *record_; }
  explicit operator bool() const { return record_; }

 private:
  T* record_ = nullptr;
};

}  // namespace kvpool::core
