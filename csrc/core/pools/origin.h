// What a lease's tokens were computed under, and so may be cached under.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/base/ref.h"

namespace kvpool::core {

// Leases that have the same tokens share one, so that the first to be cached settles it for all.
struct Salt {
  uint32_t refs = 0;
  bool is_known = true;
  std::string bytes = {};
};
inline void dispose(Salt* salt) { delete salt; }

// It passes to forks, moves and restores.
struct Origin {
  int64_t epoch = 0;  // the ledger's, when the tokens began; -1 if they came outdated from a peer
  Ref<Salt> salt;

  const std::string* known_salt() const { return salt && salt->is_known ? &salt->bytes : nullptr; }
};

// The epochs before which a pool's tokens are outdated. They outlast the cache that began them.
struct Epochs {
  int64_t cleared = 0;
  std::map<std::string, int64_t> forgotten = {};  // by salt, since it was last cleared

  bool outdate(const Origin& origin, const std::string& salt) const {
    auto found = forgotten.find(salt);
    return origin.epoch < (found == forgotten.end() ? cleared : found->second);
  }
};

}  // namespace kvpool::core
