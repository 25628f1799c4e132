// What a scheduler asks of its workers. It is plain data: a worker needs only this header.
#pragma once

#include <cstdint>
#include <vector>

namespace kvpool {

// Every worker runs every plan, in order, each before the pass that was scheduled with it. A step
// starts once the earlier steps and passes have finished, but for the copies that run aside.
struct CopyPlan {
  // The device's blocks are numbered from 1, and the host's from 0.
  enum class Op : int32_t {
    zero,  // fills each of `blocks` with zero bytes
    copy,  // copies the device's block `other` to each of `blocks`
    save,  // copies `blocks[i]` to the host's block `other + i`
    // The same, but later steps and passes need not wait for it. Each such step is one copy aside,
    // and they run in order among themselves, as on a second stream.
    save_aside,
    load,  // copies the host's block `other + i` to `blocks[i]`
    // Later steps and passes wait for all copies aside, of this plan and of earlier ones, but the
    // latest `other`. A worker that runs `save_aside` as `save` has nothing to do.
    wait,
  };
  struct Step {
    Op op;
    int32_t other;
    std::vector<int32_t> blocks;
    bool operator==(const Step&) const = default;
  };

  // An empty plan need not be sent.
  bool empty() const { return steps.empty(); }

  uint64_t number = 0;  // how many came before it that were not empty
  std::vector<Step> steps;
};

}  // namespace kvpool
