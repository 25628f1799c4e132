#include <cstring>

#include "core/ledger/sequence.h"
#include "rig.h"
#include "strict/strict.h"

namespace kvpool::tests {
namespace {

using kernels::Reading;
using Read = Reading::Read;

// Word-aligned and not, in both layouts; the last is large enough to be cut into slices.
const Shape kShapes[] = {{},
                         {.hnd = true},
                         {.heads = 3, .head_bytes = {5, 7}, .skew = 3},
                         {.heads = 3, .head_bytes = {8, 3}, .hnd = true, .skew = 8},
                         {.pages = 3, .head_bytes = {40'000}}};

struct Inspected {
  Inspected(Backend backend, const Shape& shape) : device(backend), pool(ledger, device, shape) {}

  uint64_t run(Reading probe) {
    uint64_t result = 0;
    prober.run(pool.memory.get(), nullptr, {&probe, 1}, [&](auto got) { result = got[0]; });
    prober.collect(/*wait=*/true);
    return result;
  }
  uint64_t sum(int32_t from, int32_t to) {
    return run({nullptr, 2, from, to, Read::checksum, 0, false, 0});
  }
  // The reference: what the planes hold once these tokens of page 2 are all `value`.
  std::vector<Bytes> filled(int64_t from, int64_t to, int value) const {
    std::vector<Bytes> planes = pool.data;
    for (size_t p = 0; p < planes.size(); ++p) {
      for (int64_t at = 8 + from; at < 8 + to; ++at) {
        for (int64_t head = 0; head < pool.shape.heads; ++head)
          std::memset(&planes[p][pool.offset(p, at, head)], value, pool.shape.head_bytes[p]);
      }
    }
    return planes;
  }
  std::byte& last_byte(int64_t token) {
    size_t p = pool.data.size() - 1;
    int64_t start = pool.offset(p, 8 + token, pool.shape.heads - 1);
    return pool.data[p][start + pool.shape.head_bytes[p] - 1];
  }

  Device device;
  core::Ledger ledger;
  Pool pool;
  strict::Prober prober{*device.queue};
};

TEST_CASE("a probe compares and overwrites its own tokens and no other byte") {
  Backend backend = each_backend();
  for (const Shape& shape : kShapes) {
    Inspected it(backend, shape);
    Reading poison{nullptr, 2, 1, 3, Read::differences, 0xFF, true, 0xFF};
    auto expected = it.filled(1, 3, 0xFF);
    CHECK(it.run(poison) != 0);
    CHECK((it.pool.data == expected));
    CHECK(it.run(poison) == 0);
    it.last_byte(2) ^= std::byte{1};
    expected = it.filled(1, 3, 0);
    poison.value = 0;
    CHECK(it.run(poison) != 0);
    CHECK((it.pool.data == expected));
  }
}

TEST_CASE("checksums add up over ranges, agree between back ends and see only their range") {
  for (const Shape& shape : kShapes) {
    Inspected gpu(Backend::gpu, shape), cpu(Backend::cpu, shape);
    for (size_t p = 0; p < cpu.pool.data.size(); ++p)
      std::ranges::copy(gpu.pool.data[p], cpu.pool.data[p].begin());
    uint64_t whole = cpu.sum(0, 4), middle = cpu.sum(1, 3);
    CHECK(gpu.sum(0, 1) + gpu.sum(1, 3) + gpu.sum(3, 4) == whole);
    for (int64_t token = 0; token < 4; ++token) {
      gpu.last_byte(token) ^= std::byte{1};
      CHECK((gpu.sum(1, 3) != middle) == (token == 1 || token == 2));
      gpu.last_byte(token) ^= std::byte{1};
    }
  }
}

struct Watched {
  explicit Watched(Backend backend, int64_t budget = 1 << 20, bool wants_writes = false)
      : device(backend), strict(budget, wants_writes) {
    ledger.watcher = &strict;
    strict.watch(*kv.books, *kv.memory);
  }
  ~Watched() {
    device.finish();
    ledger.watcher = nullptr;
  }

  // The caller's own kernel, behind the work queued so far.
  void launch(std::function<void()> work) {
    device.gpu ? device.gpu->enqueue(device.stream, work) : work();
  }
  void flip(int64_t location, size_t plane = 1) {
    launch([=, this] { kv.data[plane][kv.offset(plane, location, 1)] ^= std::byte{1}; });
  }
  void flip_last_byte(const core::Lease& backup) {
    auto [offset, size] = core::saved_in(backup).parts.at(0).extents.back();
    launch([at = store.memory.host(offset + size - 1)] { *at ^= std::byte{1}; });
  }
  Lease committed(int64_t tokens, std::vector<size_t> planes = {0, 1}) {
    core::Lease* seq = kv.alloc(*a, tokens).get();
    for (int64_t at : core::locations(*seq, 0, {}, kHere)) {
      for (size_t plane : planes) flip(at, plane);
    }
    ledger.commit({&seq, 1}, {tokens}, kHere);
    return seq;
  }
  std::string check() { return headline(strict.check(kHere)); }
  std::string audit() { return headline(strict.audit(kHere)); }
  static std::string headline(const std::optional<core::Violation>& found) {
    return found ? found->headline : "";
  }

  Device device;
  core::Ledger ledger{/*reuse_last=*/true};
  Pool kv{ledger, device};
  Store store{ledger, device, 16384};
  strict::Strict strict;
  Owner a = ledger.open({"a"}, kHere);
};

const std::string kBackupChanged = R"(stray write: the backup of "a" in "host" changed)";

TEST_CASE("a correct program far ahead of its device raises no alarm and never waits") {
  Watched it(Backend::gpu, 1024);
  for (int step = 0; step < 20; ++step) {
    it.device.stream = step % 3;
    it.committed(5 + step);
    it.ledger.release(*restore(it.store.save(*it.a)).at(0), kHere);
    CHECK(it.check() == "");
  }
  CHECK(it.device.gpu->synchronizes == 0);
  CHECK(it.audit() == "");
}

TEST_CASE("damage surfaces once the device gets there, and names the holder of that time") {
  Watched it(Backend::gpu);
  Lease seq = it.committed(4);
  int64_t location = seq->pages()[0] * 4;
  it.ledger.release(*seq, kHere);
  it.flip(location);
  it.kv.alloc(*open(it.ledger), 48);
  CHECK(it.check() == "");
  it.device.finish();
  std::string found = it.check();
  CHECK(found.starts_with("write after release"));
  CHECK(found.ends_with(R"(its last holder was "a")"));
  CHECK(it.audit() == "");
}

TEST_CASE("a token is missing from the first plane that has not one byte of it") {
  Backend backend = each_backend();
  for (bool wants_writes : {false, true}) {
    Watched it(backend, 0, wants_writes);
    it.committed(3, {1});
    CHECK(it.audit().starts_with(
        R"(missing write: token 0 of "a" was committed, but layer 0 never)"));
    it.committed(3, {});
    CHECK(it.audit().starts_with("missing write") == wants_writes);
  }
}

TEST_CASE("a stray write to a backup is reported once") {
  Watched it(each_backend());
  it.committed(41);
  Lease backup = it.store.save(*it.a);
  CHECK(it.audit() == "");
  it.flip_last_byte(*backup);
  CHECK(it.audit() == kBackupChanged);
  CHECK(it.audit() == "");
}

TEST_CASE("a damaged backup is found as it is restored, though no check has reached it") {
  Watched it(each_backend(), 0);
  it.committed(6);
  Lease backup = it.store.save(*it.a);
  it.flip_last_byte(*backup);
  restore(backup);
  it.store.save(*it.a);  // onto the same bytes
  it.device.finish();
  CHECK(it.check() == kBackupChanged);
  CHECK(it.audit() == "");
}

TEST_CASE("the rotation reaches backups after the pools") {
  Watched it(each_backend(), 256);
  it.committed(6);
  it.flip_last_byte(*it.store.save(*it.a));
  int checks = 1;
  for (; checks < 20 && it.check() == ""; ++checks) it.device.finish();
  CHECK(checks == (it.device.gpu ? 14 : 13));  // twelve pages, the backup, and a GPU's delay
}

TEST_CASE("a look at a cpu pool's backup does not let it overwrite what a gpu is restoring") {
  Device cpu(Backend::cpu);
  Watched it(Backend::gpu);
  Pool on_cpu(it.ledger, cpu);
  it.strict.watch(*on_cpu.books, *on_cpu.memory);
  Lease seq = it.committed(4);
  it.device.finish();
  Bytes expected = it.kv.read(seq->pages().held());
  Lease backup = it.store.save(*it.a);
  Owner b = open(it.ledger);
  on_cpu.alloc(*b, 4);
  Lease other = it.store.save(*b);

  Lease back = restore(backup)[0];
  it.ledger.release(*other, kHere);  // which takes a last look at it
  on_cpu.alloc(*b, 4);
  it.store.save(*b);
  it.device.finish();
  CHECK(it.kv.read(back->pages().held()) == expected);
  CHECK(it.audit() == "");
  it.strict.forget(*on_cpu.books);
}

}  // namespace
}  // namespace kvpool::tests
