#pragma once

#include "memcheck/findings.h"
#include "memcheck/prober.h"

namespace kvpool::memcheck {

// What each unit of one pool should hold, and the probes that find out whether it does.
//
// A free unit is all poison. A page in use has three ranges of tokens: the first `sealed` have a
// checksum, those up to `room` are its sequence's to write, and the rest are zero.
class PoolWatch {
 public:
  // As NaN in every float format, it also shows in the output of whoever reads a free page.
  static constexpr uint8_t kPoison = 0xFF;

  // Poisons the whole pool but for its padding.
  PoolWatch(core::UnitPool& pool, const backends::PoolMemory& memory, Prober& prober,
            Findings& findings);

  void taken(const core::Lease& lease, int64_t count, core::Site site);
  void freed(core::Units units, const core::Lease* last, core::Site site);
  void grown(const core::Lease& seq);
  void committed(const core::Lease& seq, int64_t before, core::Site site);
  void copied(const core::Lease& seq, core::Site site);
  void checkpointed(const core::Lease& state, bool is_checkpoint, core::Site site);
  // Queues the probes for one unit, and returns the bytes that they read.
  int64_t verify(core::Unit unit);
  void flush();

  core::UnitPool& pool;
  Prober& prober;

 private:
  struct Shadow {
    std::shared_ptr<const Trail> trail;
    uint64_t sum = 0;  // as of the results that have come back
    int32_t sealed = 0, room = 0;
    bool free = true;
  };
  enum class Question : uint8_t { none, poison, zeros, seal, first_seal, sum };
  struct Asked {
    Question question;
    core::Unit unit;
    std::shared_ptr<const Trail> trail;
  };

  void ask(Question question, core::Unit unit, int64_t from, int64_t to,
           std::optional<uint8_t> then = {});
  void answer(const Asked& asked, uint64_t result);

  const backends::PoolMemory& memory_;
  Findings& findings_;
  std::vector<Shadow> shadows_;
  std::vector<kernels::Probe> probes_;
  std::vector<Asked> asked_;
};

}  // namespace kvpool::memcheck
