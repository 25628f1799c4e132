// What a tier remembers of the prefixes that it has evicted, to know them when they come back.
#pragma once

#include "core/base/zeroed.h"
#include "core/cache/token_tree.h"
#include "core/pools/eviction_order.h"

namespace kvpool::core {

// A sequence has *marks* at fixed pages, each with a hash of all its ids so far. Of an evicted mark
// it keeps 8 bytes, a *ghost*, in a table of a fixed size. Two prefixes may be mistaken for each
// other, which costs a little of the policy's accuracy and never a wrong hit.
class History {
 public:
  History(int64_t capacity_in_pages, int64_t page_size, size_t stocks);

  // The tree's own changes.
  uint64_t seed(const std::string& salt) const;
  void grew(TokenNode& node, int64_t from_page);
  void split(TokenNode& head, TokenNode& tail) const;

  // These pages of a node go on waiting, as ghosts.
  void evicted(const TokenNode& node, int64_t from_page, int64_t to_page, Stamp& stamp);

  // How far the ghosts go on along a request's ids, from where the tree stops. Those have come
  // back.
  struct Recalled {
    int64_t pages;
    Visit visit = {};  // of the last one, if there was any
    Returns::Epoch age = 0;
  };
  Recalled recall(Prefix known, TokenIds ids, const std::string& salt);

  void forget(const std::string& salt) { ++generations_[place_of(salt)]; }
  void clear();

  Returns returns;
  bool is_forgetting = false;  // then what is evicted leaves no ghosts

 private:
  struct Ghost {
    uint32_t hash;  // 0 for none
    uint16_t since;
    Visit visit;
  };
  struct Bucket {
    Ghost ghosts[8];
  };

  int64_t spacing(int64_t page) const;
  int64_t next_mark(int64_t page) const { return (page | (spacing(page) - 1)) + 1; }
  uint64_t sum_at(const TokenNode& node, int64_t page) const;
  uint64_t add(uint64_t sum, const int64_t* ids, int64_t from_page, int64_t to_page) const;
  Bucket& bucket_of(uint64_t hash);
  size_t place_of(const std::string& salt) const;
  Returns::Epoch age_of(Ghost ghost) const { return uint16_t(returns.now() - ghost.since); }

  const int64_t page_size_, least_spacing_, most_spacing_;
  const size_t bucket_count_;
  Zeroed<Bucket> buckets_;
  // A salt's ghosts are lost for good when its seed changes, and so are those of a few others.
  std::array<uint32_t, 512> generations_ = {};
};

}  // namespace kvpool::core
