#pragma once

#include "core/pools/store.h"
#include "strict/damage.h"
#include "strict/prober.h"

namespace kvpool::strict {

// One backup's checksums, block by block, so that a large one can be verified over many steps.
class BackupWatch : public std::enable_shared_from_this<BackupWatch> {
 public:
  // `prober_of` gives the prober of the device that saved a part, or null for books alone.
  BackupWatch(const core::Lease& backup, DamageLog& damage,
              const std::function<Prober*(const core::UnitPool&)>& prober_of);

  size_t blocks() const { return blocks_.size(); }
  // Takes the blocks' checksums, or with `compare` verifies them. Returns the bytes read.
  int64_t probe(size_t from, size_t to, bool compare);

  std::vector<std::shared_ptr<Stamp>> stamps;  // one for each part: a state's, or null

 private:
  struct Block {
    Prober* prober;
    int64_t offset, bytes;
    uint64_t sum;
  };

  core::Store& store_;
  DamageLog& damage_;
  Trail trail_;
  std::vector<Block> blocks_;
};

}  // namespace kvpool::strict
