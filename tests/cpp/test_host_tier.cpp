// The host tier's copies, on a device that runs them as late as it may.
#include <cstring>

#include "core/cache/prefix_cache.h"
#include "rig.h"
#include "strict/strict.h"

namespace kvpool::tests {
namespace {

struct Tiers {
  Device device{Backend::gpu};
  Emulator& gpu = *device.gpu;
  core::Ledger ledger;
  Pool kv{ledger, device, {.pages = 4}};
  Store store{ledger, device, 4 * 256};
  core::PrefixCache cache{{kv.books}, {.host = &store.books}};
  Owner a = open(ledger), b = open(ledger);

  // A pass, which runs on the current stream only when something waits for it.
  void write(const Lease& seq, uint8_t value) {
    std::vector pages(seq->pages().held().begin(), seq->pages().held().end());
    gpu.enqueue(device.stream, [this, pages, value] {
      for (Bytes& plane : kv.data) {
        for (core::Unit page : pages)
          std::fill_n(plane.begin() + page * 128, 128, std::byte(value));
      }
    });
  }
  void cache_prompt(uint8_t value, int64_t tokens = 16) {
    Lease seq = kv.alloc(*a, tokens);
    write(seq, value);
    core::Lease* given = seq.get();
    ledger.commit({&given, 1}, {tokens}, kHere);
    cache.insert({{&given, 1}, {std::vector<int64_t>(tokens, value)}, {}, ""}, kHere);
    ledger.release(*seq, kHere);
  }
  void evict() {
    Lease other = kv.alloc(*b, 16);
    write(other, 0xEE);
    ledger.release(*other, kHere);
  }
  Lease match(uint8_t value) {
    std::vector<Lease> out;
    REQUIRE(cache.match(*a, {std::vector<int64_t>(17, value)}, "", 16, out, kHere));
    return out[0];
  }
  bool has(const Lease& seq, uint8_t value) {
    return kv.read(seq->pages().held()) == Bytes(1024, std::byte(value));
  }
};

TEST_CASE_FIXTURE(Tiers,
                  "a page is copied after its pass, and not reused before its copy has run") {
  cache_prompt(1);
  device.stream = 1;
  evict();
  gpu.finish(1);
  Lease hit = match(1);
  gpu.finish();
  CHECK(has(hit, 1));
  CHECK(gpu.synchronizes == 0);
}

TEST_CASE_FIXTURE(Tiers, "a copy to the host holds up no pass that leaves its pages alone") {
  cache_prompt(1, 8);
  bool copied = false;
  gpu.enqueue(Emulator::kAside, [&] { copied = true; });
  Lease other = kv.alloc(*b, 8);
  write(other, 2);
  kv.memory->zero(0);
  gpu.finish(0);
  CHECK_FALSE(copied);
  CHECK(*store.memory.host() != std::byte(1));
  gpu.finish();
  CHECK(*store.memory.host() == std::byte(1));
}

TEST_CASE_FIXTURE(Tiers, "a page is not read before it has arrived, nor its host bytes reused") {
  cache_prompt(1);
  evict();
  device.stream = 2;
  Lease hit = match(1);
  std::vector pages(hit->pages().held().begin(), hit->pages().held().end());
  Bytes read;
  gpu.enqueue(2, [&] { read = kv.read(pages); });
  ledger.release(*hit, kHere);
  cache_prompt(3);  // which takes the whole store
  gpu.finish(Emulator::kAside);
  CHECK(read == Bytes(1024, std::byte(1)));
  gpu.finish();
}

TEST_CASE_FIXTURE(Tiers, "a backup is not overwritten by the late copy of what it evicted") {
  cache_prompt(1, 8);
  Lease seq = kv.alloc(*b, 8);
  write(seq, 2);
  Lease first = store.save(*b);
  write(seq = kv.alloc(*b, 8), 4);
  Lease second = store.save(*b);
  gpu.finish(0);
  gpu.finish();
  CHECK(store.read(*first) == Bytes(512, std::byte(2)));
  CHECK(store.read(*second) == Bytes(512, std::byte(4)));
}

TEST_CASE("a pool's copy to the host tier takes 4 blocks of threads, or the copy engine") {
  int64_t piece = 512 << 10, pages = 34, grid = 4;
  SUBCASE("small pieces") {}
  SUBCASE("large pieces") { piece = 1 << 20, pages = 2, grid = 0; }
  Device device(Backend::gpu);
  core::Ledger ledger;
  Pool kv(ledger, device,
          {.pages = pages, .page_size = 1, .heads = 1, .head_bytes = {piece, piece}});
  Store store(ledger, device, pages * 2 * piece, backends::HostMemory::kChunkBytes);
  core::PrefixCache cache({kv.books}, {.host = &store.books});
  Owner owner = open(ledger);
  Lease seq = kv.alloc(*owner, pages);
  core::Lease* given = seq.get();
  ledger.commit({&given, 1}, {pages}, kHere);
  cache.insert({{&given, 1}, {std::vector<int64_t>(pages)}, {}, ""}, kHere);
  device.finish();
  Bytes sent = kv.read(seq->pages().held());
  CHECK(std::memcmp(sent.data(), store.memory.host(), sent.size()) == 0);
  CHECK(device.gpu->widest_grid[Emulator::kAside] == grid);
  if (!grid) return;
  kv.memory->fill(1, pages, 0);  // as many bytes, on the current stream
  CHECK(device.gpu->widest_grid[0] == Emulator::kDeviceBlocks);
}

TEST_CASE("whichever call of the device fails, both tiers add up and serve no wrong byte") {
  for (int call = 1; call < 60; ++call) {
    CAPTURE(call);
    Tiers t;
    t.gpu.fail_in = call;
    try {
      t.cache_prompt(1);
      t.evict();
      t.match(1);
    } catch (const DeviceFailure&) {
    }
    t.gpu.fail_in = 0;
    t.ledger.audit();
    t.ledger.retire(*t.a, kHere);
    t.a = open(t.ledger);
    t.evict();
    Lease hit = t.match(1);
    t.gpu.finish();
    CHECK((hit->tokens() == 0 || t.has(hit, 1)));
  }
}

TEST_CASE_FIXTURE(Tiers, "strict mode names a cached page that changed on the host") {
  strict::Strict strict(1 << 20);
  strict.watch(*kv.books, *kv.memory);
  ledger.watcher = &strict;
  cache_prompt(1);
  CHECK_FALSE(strict.audit(kHere));
  store.memory.host()[700] ^= std::byte(1);
  auto found = strict.audit(kHere);
  REQUIRE(found);
  CHECK(found->headline.find("changed on the host") != std::string::npos);
  CHECK_FALSE(strict.audit(kHere));
  ledger.watcher = nullptr;
}

}  // namespace
}  // namespace kvpool::tests
