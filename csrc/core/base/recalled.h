#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace kvpool::core {

// A batch that has passed some check. A step hands the same batch to several calls, and comparing
// addresses costs far less than visiting each member again. Whoever keeps one must forget it before
// the check could fail, and before a member's address could be reused.
template <class T>
class Recalled {
 public:
  using Members = std::span<T* const>;

  bool is(Members batch) const {
    return !batch.empty() && batch.size() == members_.size() &&
           std::equal(batch.begin(), batch.end(), members_.data());
  }
  void keep(Members batch) { members_.assign(batch.begin(), batch.end()); }
  void forget() { members_.clear(); }
  Members members() const { return members_; }

 private:
  std::vector<T*> members_;
};

}  // namespace kvpool::core
