#include "rig.h"

namespace kvpool::tests {
namespace {

TEST_CASE("host memory is locked in chunks, and a failure at any chunk unlocks the rest") {
  auto gpu = std::make_shared<Emulator>();
  {
    backends::HostMemory memory(3 * 4096 + 1, 4096);
    for (int chunk = 1; chunk <= 4; ++chunk) {
      gpu->fail_in = chunk;
      std::string message =
          core::text("cannot page-lock 12289 bytes of host memory, only ", (chunk - 1) * 4096,
                     ": ask for less, or free some memory (the emulated device failed)");
      CHECK_THROWS_WITH_AS(memory.lock(gpu), message.c_str(), backends::OutOfMemory);
      CHECK_FALSE(memory.locked());
      CHECK(gpu->locked_ranges() == 0);
    }
    memory.lock(gpu);
    memory.lock(gpu);
    CHECK(gpu->locked_ranges() == 4);
    CHECK(memory.device(4097) == memory.host(4097));
    CHECK(memory.left_in_chunk(4097) == 4095);
  }
  CHECK(gpu->locked_ranges() == 0);
}

TEST_CASE("a storage whose record lacks its address is asked for it") {
  const uintptr_t record[] = {1, 2, 3};
  uintptr_t address = 4;
  backends::Anchors anchors;
  anchors.add(record, [&] { return address; });
  anchors.require_unmoved();
  address = 5;
  CHECK_THROWS_AS(anchors.require_unmoved(), std::runtime_error);
}

TEST_CASE("a queue or pool that fails while it is made leaves nothing behind") {
  auto gpu = std::make_shared<Emulator>();
  int failures = 0;
  for (bool made = false; !made;) {
    gpu->fail_in = failures + 1;
    try {
      auto queue = std::make_shared<backends::StreamQueue>(gpu, [] { return Stream{0}; }, 256);
      backends::PoolMemory memory(queue, {{nullptr, 8, 8, 8, 1, 8, 0, 0, 0}}, 2, 1);
      gpu->fail_in = 0;
      made = true;
    } catch (const DeviceFailure&) {
      ++failures;
    } catch (const backends::OutOfMemory&) {
      ++failures;
    }
    CHECK(gpu->locked_ranges() == 0);
    CHECK(gpu->events == 0);
  }
  CHECK(failures >= 6);
}

struct Outcome {
  int failures = 0;
  uint64_t digest = 0;
  std::vector<core::Unit> units;
};

// Allocates, saves and restores. The device's `nth` call fails, and the ledger's is made again.
Outcome retract(int nth, bool reuse_last) {
  CAPTURE(nth);
  Device device(Backend::gpu, 16);
  core::Ledger ledger(reuse_last);
  Pool kv(ledger, device), states(ledger, device, {.page_size = 1, .kind = core::Kind::state});
  Store store(ledger, device, 4096, 512);
  Owner owner = ledger.open({"req"}, kHere);  // the digest covers its name
  Outcome outcome;
  auto books = [&] {
    return std::tuple(ledger.digest(), owner->lease_count, kv.books->stock.usage(),
                      states.books->stock.usage(), store.books.stock.usage());
  };
  auto insist = [&](std::function<void()> call) {
    auto before = books();
    ++device.stream;
    try {
      return call();
    } catch (const DeviceFailure&) {
      ++outcome.failures;
    } catch (const backends::OutOfMemory&) {
      ++outcome.failures;
    }
    CHECK(bool(books() == before));
    ledger.audit();
    ++device.stream;
    call();
  };
  std::vector<Lease> leases;
  Lease backup;
  Bytes expected;
  device.gpu->fail_in = nth;
  insist([&] {
    core::Want wants[] = {{kv.books, 20}, {states.books}, {states.books}};
    leases.clear();
    ledger.alloc(*owner, wants, leases, kHere);
  });
  expected = kv.read(leases[0]->pages().held());
  insist([&] { backup = store.save(*owner); });
  device.finish();
  kv.scribble();
  states.scribble();
  insist([&] {
    leases.clear();
    ledger.restore(*backup, leases, kHere);
  });
  device.gpu->fail_in = 0;
  device.finish();
  CHECK(kv.read(leases[0]->pages().held()) == expected);
  CHECK(states.read(leases[2]->pages().held()) == Bytes(64));
  outcome.digest = ledger.digest();
  for (Lease& lease : leases) {
    for (core::Unit unit : lease->pages().all()) outcome.units.push_back(unit);
  }
  return outcome;
}

void fail_each_call(bool reuse_last) {
  Outcome untroubled = retract(0, reuse_last);
  int nth = 1, diverged = 0;
  for (Outcome outcome; (outcome = retract(nth, reuse_last)).failures; ++nth) {
    diverged += outcome.digest != untroubled.digest || outcome.units != untroubled.units;
  }
  CHECK(nth > 20);
  CHECK(diverged == 0);
}

TEST_CASE("whichever device call fails, the books and the bytes are as if it had not been made") {
  fail_each_call(false);
}

TEST_CASE("a failed call keeps the order of free units when they are reused last") {
  fail_each_call(true);
}

TEST_CASE("a call that fails halfway adds nothing to the plan") {
  Device device(Backend::gpu);
  core::Ledger ledger;
  Pool real(ledger, device, {.page_size = 1, .kind = core::Kind::state});
  auto& blocks = ledger.add<core::Blocks>("blocks", 4);
  auto& planned = ledger.add_pool({.name = "states", .kind = core::Kind::state, .blocks = &blocks});
  Owner owner = open(ledger);
  Lease earlier = ledger.alloc(*owner, {&planned}, kHere);
  auto zeroed = [&] {
    std::vector<core::Unit> units;
    blocks.planner.pending().each_step([&](core::CopyPlan::Step step) {
      units.insert(units.end(), step.blocks.begin(), step.blocks.end());
    });
    return units;
  };
  core::Want wants[] = {{&planned}, {real.books}};
  std::vector<Lease> leases;
  device.gpu->fail_in = 1;
  CHECK_THROWS_AS(ledger.alloc(*owner, wants, leases, kHere), DeviceFailure);
  CHECK(zeroed() == std::vector{earlier->slot()});
  CHECK(blocks.stock.free == 3);
  ledger.audit();
  leases.clear();
  REQUIRE(ledger.alloc(*owner, wants, leases, kHere));
  CHECK(zeroed() == std::vector{earlier->slot(), leases[0]->slot()});
}

}  // namespace
}  // namespace kvpool::tests
