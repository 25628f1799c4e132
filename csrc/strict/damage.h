#pragma once

#include "core/ledger/ledger.h"

namespace kvpool::strict {

// Who last had some memory, kept after the lease itself is gone.
struct Trail {
  core::Ref<core::Owner> owner;  // null: the prefix cache, or nobody ever
  core::Site acquired{};
  core::Site then{};  // where it was committed or saved or, once free, released
  core::Fate fate = core::Fate::live;
  bool evicted = false;
};

// A state's checksum as of its last commit, which its copies share.
struct Stamp {
  Trail trail;
  uint64_t sum = 0;
  bool reported = false;
};

enum class Damage : uint8_t { after_release, committed, past_the_end, checkpoint, backup, on_host };

// Damage that was seen and is not yet reported. On a GPU it comes to light some calls later, and
// so on every device it waits for the next `check` or `audit`.
class DamageLog {
 public:
  // `current` says that the unit has not changed hands since it was probed.
  void add(Damage damage, const core::Pool& pool, core::Unit unit, const Trail& trail,
           bool current);
  // `use` completes "was ...".
  void add_moved_state(const core::Pool& pool, core::Unit slot, const Stamp& stamp, const char* use,
                       const Trail& user);
  void add_unwritten(const core::Pool& pool, core::Unit page, int64_t token, int64_t layer,
                     const Trail& trail);
  std::optional<core::Violation> take(core::Site site);
  void put_back(core::Violation damage) { damage.story.pop_back(), first_ = std::move(damage); }

 private:
  std::optional<core::Violation> first_;
  int64_t others_ = 0;
};

}  // namespace kvpool::strict
