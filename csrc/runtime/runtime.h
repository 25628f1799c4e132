#pragma once

#include <map>

#include "backends/pool_memory.h"
#include "runtime/tensors.h"
#include "strict/strict.h"

namespace kvpool::runtime {

struct Strictness {
  int64_t budget;
  bool wants_writes;
};

// A ledger's books, joined to the memory behind them: a queue for each device, the stores' host
// memory, and strict mode.
class Runtime {
 public:
  explicit Runtime(std::optional<Strictness> strictness);

  // Without tensors, it is books alone.
  core::UnitPool& add_pool(core::PoolShape shape, std::optional<Tensors> tensors);
  core::Store& add_store(std::string name, int64_t bytes);
  // Waits for the work on its memory, and lets go of it. Its books stay.
  void drop(core::Pool& pool);
  static backends::PoolMemory* memory(const core::UnitPool& pool) {
    return pool.blocks ? nullptr : static_cast<backends::PoolMemory*>(pool.memory);
  }

  // What a step's check adds to that of the books. It throws if a GPU has skipped a wild location.
  std::optional<core::Violation> check_memory(core::Site site);
  std::optional<core::Violation> audit(core::Site site);
  // Lends the device memory out, once the work on it has run, and takes it back.
  void sleep(bool keep_host_cache, core::Site site);
  void wake();
  // Behind all device work so far.
  std::vector<backends::Mark> marks() const;

  core::Ledger books;

 private:
  std::shared_ptr<backends::Queue> queue_for(const Tensors& tensors);
  void back(std::unique_ptr<backends::HostMemory>& memory, int64_t bytes);

  std::map<int, std::shared_ptr<backends::Queue>> queues_;
  std::vector<std::pair<core::UnitPool*, std::unique_ptr<backends::PoolMemory>>> pools_;
  std::vector<std::pair<core::Store*, std::unique_ptr<backends::HostMemory>>> stores_;

 public:
  const std::unique_ptr<strict::Strict> strict;  // or null. Last, since it uses all the rest.
};

}  // namespace kvpool::runtime
