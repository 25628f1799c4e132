// A hybrid model on the books of a Blocks, with a worker whose passes check every word they read.
#pragma once

#include "api_rig.h"
#include "emulator.h"
#include "runtime/copier.h"
#include "worker.h"

namespace api {

using kvpool::CopyPlan;
using kvpool::tests::Emulator;
using Ids = std::vector<int64_t>;
using Op = CopyPlan::Op;

// Where plans and passes run. A block has eight words.
class Machine {
 public:
  virtual ~Machine() = default;
  virtual void run(const CopyPlan& plan) = 0;
  virtual void launch(std::function<void()> pass) = 0;
  virtual void finish() = 0;
  virtual uint64_t& word(int32_t block, int64_t index) = 0;
};

// The example's worker, which knows only what the manual says of plans.
struct Plain final : Machine {
  Plain(int64_t blocks, int64_t host_blocks) : worker(blocks, host_blocks) {}
  void run(const CopyPlan& plan) override { worker.run(plan); }
  void launch(std::function<void()> pass) override { pass(); }
  void finish() override { worker.wait(); }
  uint64_t& word(int32_t block, int64_t index) override {
    return worker.device.at(block).at(index);
  }

  Worker worker;
};

// A copier on the emulated GPU, over two tensors that each have half of a block.
struct Gpu final : Machine {
  struct Options {
    bool is_strict = false;
    int64_t piece_bytes = 32;
    std::shared_ptr<Emulator> emulator = std::make_shared<Emulator>();
  };
  Gpu(int64_t blocks, int64_t host_blocks, Options options);
  Gpu(int64_t blocks, int64_t host_blocks) : Gpu(blocks, host_blocks, Options()) {}
  ~Gpu() override { finish(); }

  void run(const CopyPlan& plan) override;
  void launch(std::function<void()> pass) override { emulator->enqueue(0, std::move(pass)); }
  void finish() override { emulator->finish(); }
  uint64_t& word(int32_t block, int64_t index) override {
    return tensors[index % 2].at(block * piece_words + index / 2);
  }

  std::shared_ptr<Emulator> emulator;
  int64_t piece_words;
  std::vector<uint64_t> tensors[2];
  std::optional<kvpool::runtime::Copier> copier;
  kvpool::runtime::Copier::Damage damage;
};

struct Request {
  Owner owner;
  Ids ids;
  std::vector<Lease> leases = {};  // of the three pools, unless it has a backup
  Lease backup = {};

  int64_t done() const { return leases[0].committed(); }
};

struct Model {
  int64_t blocks = 24, host_blocks = 48;
  kvpool::Attention local = {.window = 3};
  kvpool::CacheOptions cache = {};  // but for the host, which it always has
};

// Full attention in pages of 4, local attention in pages of 2, and a state. A token's KV, and the
// state after it, depend on all ids up to it, so any page or state is right for one prefix alone.
class Engine {
 public:
  Engine(Machine& machine, const Model& model = {});
  ~Engine() { machine.finish(); }

  Request admit(Ids ids, int64_t limit = 1000);
  // Gives the next tokens room and commits them. Their pass is launched by `step`.
  void schedule(Request& request, int64_t tokens);
  // Runs the plan, and then launches the passes that were scheduled.
  CopyPlan step();
  void compute(Request& request, int64_t tokens) { schedule(request, tokens), step(); }
  void cache_so_far(const Request& request, bool before_pass = false);
  Request fork(const Request& parent);
  void retract(Request& request, bool keep_shared = false);
  void restore(Request& request) { request.leases = std::exchange(request.backup, {}).restore(); }
  // Takes all blocks that are available, which evicts them, and writes over them.
  void trample();
  // Of the words that passes have read, once they have run.
  int64_t wrong_words() { return machine.finish(), wrong_; }
  int64_t words_read() const { return read_; }

  Machine& machine;
  const Model model;
  kvpool::Ledger ledger{[](const std::string&) {}};
  kvpool::Blocks blocks{ledger, model.blocks};
  kvpool::Pool full = blocks.kv_pool("full", 4), local = blocks.kv_pool("local", 2, model.local),
               states = blocks.state_pool("states");
  kvpool::HostStore host = blocks.host_store(model.host_blocks);
  kvpool::PrefixCache cache;

 private:
  struct Pass {
    Ids ids;
    int64_t from;
    std::vector<int32_t> full, local;
    int32_t old_state, new_state;
  };
  void run(const Pass& pass);

  std::vector<Pass> scheduled_;
  std::vector<Lease> read_states_;  // held until the passes that read them are launched
  int64_t names_ = 0, wrong_ = 0, read_ = 0;
};

Ids prompt(int64_t topic, int64_t tokens);
int64_t blocks_in(const CopyPlan& plan, Op op);

// Uses every op of a plan, in a few requests.
void use_every_op(Engine& engine);

}  // namespace api
