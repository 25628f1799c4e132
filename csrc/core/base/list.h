#pragma once

namespace kvpool::core {

// A list through two of its members' own pointers, oldest first.
template <class T, auto prev = nullptr, auto next = nullptr>
class List {
 public:
  T* front() const { return front_; }
  T* back() const { return back_; }
  bool empty() const { return !front_; }

  void push_back(T& item) {
    before(item) = back_;
    after(item) = nullptr;
    (back_ ? after(*back_) : front_) = &item;
    back_ = &item;
  }

  // With null, at the front.
  void insert_after(T* before, T& item) {
    T*& link = before ? after(*before) : front_;
    this->before(item) = before;
    after(item) = link;
    (link ? this->before(*link) : back_) = &item;
    link = &item;
  }

  void remove(T& item) {
    (before(item) ? after(*before(item)) : front_) = after(item);
    (after(item) ? before(*after(item)) : back_) = before(item);
  }

  struct Iterator {
    T* at;
    T& operator*() const { return *at; }
    void operator++() { at = after(*at); }
    bool operator==(const Iterator&) const = default;
  };
  Iterator begin() const { return {front_}; }
  Iterator end() const { return {nullptr}; }

 private:
  // By default they are `prev` and `next`, which can be named only once T is complete.
  static T*& before(T& item) {
    if constexpr (prev == nullptr)
      return item.prev;
    else
      return item.*prev;
  }
  static T*& after(T& item) {
    if constexpr (next == nullptr)
      return item.next;
    else
      return item.*next;
  }

  T* front_ = nullptr;
  T* back_ = nullptr;
};

}  // namespace kvpool::core
