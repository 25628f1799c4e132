#pragma once

#include <map>

#include "core/pools/store.h"
#include "strict/damage.h"
#include "strict/prober.h"

namespace kvpool::strict {

// The checksums of what host tiers keep. No block spans two units, so a tier may split and drop
// its pieces as it likes.
class HostWatch {
 public:
  explicit HostWatch(DamageLog& damage) : damage_(damage) {}

  void add(const core::Store& store, std::span<const core::Extent> extents, int64_t unit_bytes,
           Prober& prober, Trail trail);
  // Verifies these bytes, unless it may only `drop` them.
  void visit(const core::Store& store, std::span<const core::Extent> extents, bool verify,
             bool drop);
  // Goes on from where it stopped, and returns whether that ended the lap.
  using Key = std::pair<uint64_t, int64_t>;  // a store's index, and an offset
  bool verify_from(Key& cursor, int64_t& credit);

 private:
  struct Block {
    const core::Store* store;
    Prober* prober;
    int64_t offset, bytes;
    std::shared_ptr<const Trail> trail;
    uint64_t sum = 0;
  };
  using Blocks = std::vector<std::shared_ptr<Block>>;

  void probe(const Blocks& blocks, bool compare);

  DamageLog& damage_;
  std::map<Key, std::shared_ptr<Block>> blocks_;
};

}  // namespace kvpool::strict
