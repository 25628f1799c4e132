#pragma once

#include "strict/damage.h"
#include "strict/prober.h"

namespace kvpool::strict {

// What each unit of one pool should hold, and the probes that find out whether it does.
//
// A free unit is all poison. A page in use has three ranges of tokens: the first `sealed` have a
// checksum, those up to `room` are its sequence's to write, and the rest are blank. A state has a
// stamp for as long as no pass should change it.
class PoolWatch {
 public:
  // As NaN in every float format, it also shows in the output of whoever reads a free page.
  static constexpr uint8_t kPoison = 0xFF;
  // To find missing writes, since zeros are something that a model does write. Kernels read past a
  // sequence's end and mask what they get, so this is small and finite in every float format.
  static constexpr uint8_t kUnwritten = 0x0D;

  // Poisons the whole pool but for its padding.
  PoolWatch(core::UnitPool& pool, const backends::PoolMemory& memory, Prober& prober,
            DamageLog& damage, bool wants_writes);

  // All of its units are free, and hold anything.
  void wake();

  void taken(const core::Lease& lease, int64_t count, core::Site site);
  void freed(core::Units units, core::Parting parting);
  void grown(const core::Lease& lease, core::Site site);
  void committed(const core::Lease& lease, int64_t before, core::Site site);
  // Its own units were filled by a fork or a restore. A state takes over its source's stamp.
  void copied(const core::Lease& lease, std::shared_ptr<Stamp> stamp, core::Site site);
  // Or from the host tier, which has checksums of its own.
  void loaded(const core::Lease& lease, core::Site site);
  void checkpointed(const core::Lease& state, bool is_checkpoint, core::Site site);
  // Compares a state with its stamp. `use` completes "was ...".
  void verify_state(const core::Lease& state, const char* use, core::Site site);
  std::shared_ptr<Stamp> stamp_of(core::Unit slot) const { return shadows_[slot].stamp; }
  // Queues the probes for one unit, and returns the bytes that they read.
  int64_t verify(core::Unit unit);
  // And waits for the answers.
  void verify_all();
  void flush();

  core::UnitPool& pool;
  Prober& prober;

 private:
  struct Shadow {
    std::shared_ptr<const Trail> trail;
    uint64_t sum = 0;  // as of the results that have come back
    int32_t sealed = 0, room = 0;
    bool free = true;
    std::shared_ptr<Stamp> stamp = {};
  };
  enum class Question : uint8_t { none, poison, blank, written, seal, sum, stamp, unmoved };
  struct Asked {
    Question question;
    core::Unit unit;
    bool from_start;
    std::shared_ptr<const Trail> trail;
    std::shared_ptr<Stamp> stamp;
    const char* use = nullptr;  // for `unmoved`
    int64_t page = 0;           // for `written`: its place in its sequence
  };

  void seal(const core::Lease& seq, int64_t before, bool was_computed, core::Site site);
  void stamp(const core::Lease& state, core::Site site);
  Asked* ask(Question question, core::Unit unit, int64_t from, int64_t to,
             std::optional<uint8_t> then = {});
  void answer(const Asked& asked, uint64_t result);

  const backends::PoolMemory& memory_;
  DamageLog& damage_;
  const uint8_t blank_;
  const bool wants_writes_;  // or else a token that no layer wrote is no fault
  std::vector<Shadow> shadows_;
  std::vector<kernels::Reading> probes_;
  std::vector<Asked> asked_;
};

}  // namespace kvpool::strict
