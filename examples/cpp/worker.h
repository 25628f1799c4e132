// A worker that carries out plans on plain memory. A real one queues the same copies on two
// streams.
#pragma once

#include <kvpool/copy_plan.h>

#include <array>
#include <deque>
#include <stdexcept>

class Worker {
 public:
  using Block = std::array<uint64_t, 8>;

  Worker(size_t blocks, size_t host_blocks) : device(blocks + 1), host(host_blocks) {
    for (Block& block : device) block.fill(0xDEAD);
  }

  void run(const kvpool::CopyPlan& plan) {
    if (plan.empty()) return;
    if (plan.number != next_) throw std::invalid_argument("a plan was skipped or repeated");
    ++next_;
    for (const Step& step : plan.steps) run(step);
  }

  // Makes the copies aside, but for the latest few. Until then none is made: the longest delay that
  // a plan allows.
  void wait(size_t but_latest = 0) {
    for (; aside_.size() > but_latest; aside_.pop_front()) save(aside_.front());
  }

  std::vector<Block> device, host;

 private:
  using Op = kvpool::CopyPlan::Op;
  using Step = kvpool::CopyPlan::Step;

  void run(const Step& step) {
    switch (step.op) {
      case Op::zero:
        for (int32_t block : step.blocks) device.at(block) = {};
        break;
      case Op::copy:
        for (int32_t block : step.blocks) device.at(block) = device.at(step.other);
        break;
      case Op::save:
        save(step);
        break;
      case Op::save_aside:
        aside_.push_back(step);
        break;
      case Op::load:
        for (size_t at = step.other; int32_t block : step.blocks) device.at(block) = host.at(at++);
        break;
      case Op::wait:
        wait(step.other);
    }
  }

  void save(const Step& step) {
    for (size_t at = step.other; int32_t block : step.blocks) host.at(at++) = device.at(block);
  }

  uint64_t next_ = 0;
  std::deque<Step> aside_;
};
