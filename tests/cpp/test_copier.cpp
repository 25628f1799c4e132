// A worker's copier, driven by real books, on a device that runs its work as late as it may.
#include "blocks_rig.h"

namespace api {
namespace {

using kvpool::backends::OutOfMemory;
using kvpool::tests::DeviceFailure;

struct OnGpu {
  Gpu gpu;
  Emulator& device = *gpu.emulator;
};
struct Copying : OnGpu, Engine {
  explicit Copying(const Model& model = {}, Gpu::Options options = {})
      : OnGpu{{model.blocks, model.host_blocks, options}}, Engine(gpu, model) {}

  // Its 2 + 4 pages and its checkpoint are on their way to the host.
  Request cached(int64_t topic) {
    Request request = admit(prompt(topic, 20));
    compute(request, 8);
    cache_so_far(request);
    REQUIRE(blocks_in(step(), Op::save_aside) == 7);
    return request;
  }
  // Runs the passes, and says whether that took any copy aside with it.
  bool passes_wait() {
    device.finish(0);
    return device.ran(Emulator::kAside) > 0;
  }
};

TEST_CASE("a copier gives the right bytes for every op, and never waits for the device") {
  for (bool is_strict : {false, true}) {
    for (kvpool::tests::Stream first : {kvpool::tests::Stream{0}, Emulator::kAside}) {
      Copying engine({}, {.is_strict = is_strict});
      use_every_op(engine);
      CHECK(engine.device.synchronizes == 0);
      CHECK(engine.words_read() == 0);
      engine.device.finish(first);
      CHECK(engine.wrong_words() == 0);
      CHECK(engine.words_read() > 0);
      CHECK(engine.gpu.copier->synchronize().empty());
    }
  }
}

TEST_CASE_FIXTURE(Copying, "a copy aside holds up no pass that leaves its blocks alone") {
  Request request = cached(1), other = admit(prompt(2, 20)), hit = admit(prompt(1, 20));
  for (Request* each : {&request, &other, &hit}) compute(*each, 4);
  CHECK_FALSE(passes_wait());
  CHECK(words_read() > 0);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Copying, "a copy aside holds up the pass that reuses its blocks") {
  cached(1).owner.retire("done");
  trample();
  CHECK(passes_wait());
  Request hit = admit(prompt(1, 20));
  REQUIRE(hit.done() == 8);
  compute(hit, 1);
  CHECK(wrong_words() == 0);
}

TEST_CASE("a copy aside holds up the backup that reuses its host blocks") {
  Copying engine({.host_blocks = 7});
  Request request = engine.cached(1), other = engine.admit(prompt(2, 20));
  engine.compute(other, 8);
  CHECK_FALSE(engine.passes_wait());
  engine.retract(other);
  engine.step();
  CHECK(engine.passes_wait());
  engine.device.finish();
  engine.trample();
  engine.restore(other);
  engine.compute(other, 1);
  CHECK(engine.wrong_words() == 0);
}

TEST_CASE("a backup that refers to the host tier outlasts whatever the tier does") {
  Copying engine({.host_blocks = 16});
  Request request = engine.cached(1);
  engine.retract(request);
  CHECK(blocks_in(engine.step(), Op::save) == 1);  // its state alone
  SUBCASE("the tier's copy is still in flight") { CHECK(engine.device.ran(Emulator::kAside) == 0); }
  SUBCASE("the tier is cleared and filled again") {
    engine.cache.clear();
    for (int topic : {2, 3, 4}) engine.cached(topic).owner.retire("done");
    engine.trample();
  }
  SUBCASE("the tier evicts it") {
    for (int topic : {2, 3, 4}) engine.cached(topic).owner.retire("done");
    engine.trample();
    CHECK(engine.cache.peek(request.ids) == 0);
  }
  engine.restore(request);
  engine.compute(request, 1);
  engine.device.finish(0);
  CHECK(engine.wrong_words() == 0);
  engine.ledger.audit();
}

// Sends `count` blocks to the host tier and loads them back, comparing every byte.
void round_trip(Gpu& gpu, int64_t count) {
  kvpool::Ledger ledger;
  kvpool::Blocks blocks(ledger, count);
  kvpool::Pool kv = blocks.kv_pool("kv", 1);
  kvpool::PrefixCache cache({kv}, {.host = blocks.host_store(count)});
  auto bytes_of = [&](const Lease& seq) {
    std::vector<uint64_t> words;
    for (int32_t page : seq.pages()) {
      for (auto& tensor : gpu.tensors) {
        auto piece = tensor.begin() + page * gpu.piece_words;
        words.insert(words.end(), piece, piece + gpu.piece_words);
      }
    }
    return words;
  };
  Owner owner = ledger.owner("req");
  Lease seq = ledger.alloc(owner, {{kv, count}})[0];
  std::vector<uint64_t> sent = bytes_of(seq);
  gpu.run(blocks.take_plan());
  ledger.commit({seq}, count);
  cache.insert({seq}, prompt(0, count));
  seq.release();
  ledger.alloc(owner, {{kv, count}})[0].release();
  gpu.run(blocks.take_plan());
  gpu.launch([&] {
    for (auto& tensor : gpu.tensors) std::ranges::fill(tensor, 0);
  });
  seq = cache.match(owner, prompt(0, count + 1))[0];
  gpu.run(blocks.take_plan());
  gpu.finish();
  CHECK(bool(bytes_of(seq) == sent));
  owner.retire("done");
}

TEST_CASE("a copier's copy aside takes 4 blocks of threads where its load fills the device") {
  Gpu gpu(34, 34, {.piece_bytes = 512 << 10});
  round_trip(gpu, 34);
  CHECK(gpu.emulator->widest_grid[Emulator::kAside] == 4);
  CHECK(gpu.emulator->widest_grid[0] == Emulator::kDeviceBlocks);
}

TEST_CASE("a copier leaves pieces of a MiB to the copy engine") {
  Gpu gpu(2, 2, {.piece_bytes = 1 << 20});
  int before = gpu.emulator->copies;
  round_trip(gpu, 2);
  CHECK(gpu.emulator->launches == 0);
  CHECK(gpu.emulator->copies - before == 8);
}

TEST_CASE("a copier whose host memory cannot be page-locked says so as it is made") {
  auto device = std::make_shared<Emulator>();
  device->lockable_bytes = 16 << 20;
  auto error = thrown<OutOfMemory>([&] { Gpu(4, 1 << 20, {.emulator = device}); });
  CHECK(says(error.what(), "cannot page-lock 67108864 bytes of host memory, only 0"));
  CHECK(device->locked_ranges() == 0);
}

TEST_CASE("whichever device call fails, a copier gives the right bytes or refuses to go on") {
  // It runs a failed plan again, as a caller would who hoped that the failure had passed.
  struct Insistent : Machine {
    void run(const CopyPlan& plan) override {
      try {
        return gpu->run(plan);
      } catch (const DeviceFailure&) {
      }
      try {
        gpu->run(plan);
      } catch (const std::invalid_argument& error) {
        // All of it was queued, and what failed was strict mode's look at its checksums.
        CHECK(says(error.what(), "repeated"));
      }
    }
    void launch(std::function<void()> pass) override { gpu->launch(pass); }
    void finish() override { gpu->emulator->finish(0), gpu->finish(); }
    uint64_t& word(int32_t block, int64_t index) override { return gpu->word(block, index); }

    std::optional<Gpu> gpu;
  };
  for (bool is_strict : {false, true}) {
    int unmade = 0, refused = 0, survived = 0;
    for (int nth = 1;; ++nth) {
      CAPTURE(is_strict);
      CAPTURE(nth);
      auto device = std::make_shared<Emulator>();
      device->fail_in = nth;
      Insistent machine;
      try {
        machine.gpu.emplace(24, 48, Gpu::Options{.is_strict = is_strict, .emulator = device});
      } catch (const std::exception& error) {
        CHECK(says(error.what(), DeviceFailure().what()));
        ++unmade;
        continue;
      }
      Engine engine(machine);
      try {
        use_every_op(engine);
        ++survived;
      } catch (const std::exception& error) {
        CAPTURE(std::string(error.what()));
        CHECK(says(error.what(), "failed halfway"));
        ++refused;
      }
      bool has_failed = !std::exchange(device->fail_in, 0);
      CHECK(engine.wrong_words() == 0);
      CHECK(machine.gpu->damage.empty());
      if (!has_failed) break;
    }
    CHECK((unmade > 5 && refused > 20 && survived > 5));
  }
}

TEST_CASE("a strict copier names a host block that has changed") {
  Copying engine({}, {.is_strict = true});
  Request request = engine.admit(prompt(1, 20));
  engine.compute(request, 4);
  engine.retract(request);
  CopyPlan saved = engine.step();
  CHECK(engine.gpu.copier->synchronize().empty());
  int32_t host_block = saved.steps.back().other;
  engine.gpu.copier->host().host(host_block * 64)[63] ^= std::byte(1);
  engine.restore(request);
  CopyPlan loaded = engine.step();
  auto damage = engine.gpu.copier->synchronize();
  REQUIRE(damage.size() == 1);
  CHECK((damage[0].host_block == host_block && damage[0].block == request.leases[2].slot()));
  CHECK((damage[0].saved_by == saved.number && damage[0].loaded_by == loaded.number));
}

TEST_CASE("a copier refuses a plan out of order or out of range before it copies anything") {
  Gpu gpu(4, 2);
  CopyPlan::Step zero{Op::zero, 0, {1}};
  CHECK(says(refusal([&] { gpu.run({1, {zero}}); }), "skipped"));
  CHECK(says(refusal([&] { gpu.run({0, {zero, {Op::copy, 5, {1}}}}); }), "names block 5"));
  CHECK(says(refusal([&] { gpu.run({0, {zero, {Op::load, 1, {1, 2}}}}); }), "at least 3 blocks"));
  CHECK(gpu.emulator->launches == 0);
  gpu.run({0, {zero}});
  CHECK(says(refusal([&] { gpu.run({0, {zero}}); }), "repeated"));
}

}  // namespace
}  // namespace api
