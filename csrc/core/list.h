#pragma once

namespace kvpool::core {

// A list through its members' own `prev` and `next`, oldest first.
template <class T>
class List {
 public:
  T* front() const { return front_; }
  T* back() const { return back_; }
  bool empty() const { return !front_; }

  void push_back(T& item) {
    item.prev = back_;
    item.next = nullptr;
    (back_ ? back_->next : front_) = &item;
    back_ = &item;
  }

  void insert_after(T& before, T& item) {
    item.prev = &before;
    item.next = before.next;
    (before.next ? before.next->prev : back_) = &item;
    before.next = &item;
  }

  void remove(T& item) {
    (item.prev ? item.prev->next : front_) = item.next;
    (item.next ? item.next->prev : back_) = item.prev;
  }

  struct Iterator {
    T* at;
    T& operator*() const { return *at; }
    void operator++() { at = at->next; }
    bool operator==(const Iterator&) const = default;
  };
  Iterator begin() const { return {front_}; }
  Iterator end() const { return {nullptr}; }

 private:
  T* front_ = nullptr;
  T* back_ = nullptr;
};

}  // namespace kvpool::core
