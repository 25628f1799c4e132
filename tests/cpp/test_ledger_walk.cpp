#include <set>

#include "rig.h"

namespace kvpool::tests {
namespace {

// Returns the digest. Any token may be picked, spent or not, so many of the calls are refused.
uint64_t walk(unsigned seed) {
  CAPTURE(seed);
  std::mt19937 random(seed);
  auto below = [&](int64_t limit) { return int64_t(random() % limit); };
  core::Ledger ledger(seed % 2);
  core::UnitPool& kv = ledger.add_pool({"kv", core::Kind::kv, 24, 3, 0, 10});
  core::UnitPool& states = ledger.add_pool({"states", core::Kind::state, 5, 1, 0, 7});
  core::Store& store = ledger.add_store("host", 200);
  std::vector<Owner> owners(4);
  std::vector<Lease> leases;
  std::vector<core::Ref<core::Pin>> pins;
  std::vector<std::vector<core::Unit>> pinned;  // each pin's pages, while it lasts
  int names = 0, refused = 0;
  for (Owner& owner : owners) owner = ledger.open({std::to_string(++names)}, kHere);
  leases.push_back(ledger.alloc(*owners[0], {&kv, 1}, kHere));

  auto act = [&](Owner& owner, core::Lease* lease) {
    std::vector<Lease> made;
    core::Want wants[] = {{&kv, below(20)}, {&states}};
    core::Pinnable item{lease->owner.get(), lease};
    bool is_seq = lease->kind == core::Kind::kv;
    switch (below(11)) {
      case 0:
        ledger.alloc(*owner, {wants, size_t(1 + below(2))}, made, kHere);
        break;
      case 1:
        if (is_seq) ledger.extend({&lease, 1}, {below(9)}, kHere);
        break;
      case 2:
        if (is_seq) ledger.commit({&lease, 1}, {below(4)}, kHere);
        break;
      case 3:
        if (is_seq) ledger.truncate(*lease, below(lease->tokens + 1), kHere);
        break;
      case 4:
        ledger.release(*lease, kHere);
        break;
      case 5:
        made.push_back(&ledger.move(*lease, *owner, kHere));
        break;
      case 6:
        pins.push_back(ledger.pin({&item, 1}, "work", 60, kHere));
        pinned.push_back(is_seq ? lease->units : std::vector<core::Unit>());
        break;
      case 7:
        if (size_t i = below(pins.size() + 1); i < pins.size()) {
          ledger.release(*pins[i], kHere);
          pins.erase(pins.begin() + i);
          pinned.erase(pinned.begin() + i);
        }
        break;
      case 8:
        if (core::Lease* backup = ledger.save(store, *owner, kHere)) made.push_back(backup);
        break;
      case 9:
        if (lease->kind == core::Kind::backup) ledger.restore(*lease, made, kHere);
        break;
      default:
        ledger.retire(*owner, kHere);
        owner = ledger.open({std::to_string(++names)}, kHere);
    }
    leases.insert(leases.end(), made.begin(), made.end());
  };

  for (int step = 0; step < 3000; ++step) {
    CAPTURE(step);
    uint64_t before = ledger.digest();
    Owner& owner = owners[below(4)];
    Lease lease = leases[leases.size() - 1 - below(std::min<size_t>(leases.size(), 5))];
    try {
      act(owner, lease.get());
    } catch (const core::Violation&) {
      ++refused;
      REQUIRE(ledger.digest() == before);
    } catch (const std::invalid_argument&) {
      REQUIRE(ledger.digest() == before);
    }
    ledger.audit();
    std::set<core::Unit> busy;
    for (auto& pages : pinned) busy.insert(pages.begin(), pages.end());
    for (Owner& holder : owners) {
      for (core::Lease& held : holder->leases) {
        if (held.pool == &kv) busy.insert(held.units.begin(), held.units.end());
      }
    }
    REQUIRE(kv.available() == kv.capacity - int64_t(busy.size()));
  }
  CHECK(refused > 0);
  for (Owner& owner : owners) ledger.retire(*owner, kHere);
  for (auto& pin : pins) ledger.release(*pin, kHere);
  for (auto& pool : ledger.pools()) CHECK(pool->usage().free == pool->usage().capacity);
  return ledger.digest();
}

TEST_CASE("in a random walk the books add up, and a page is free unless held or pinned") {
  for (unsigned seed = 1; seed <= 4; ++seed) CHECK(walk(seed) == walk(seed));
}

}  // namespace
}  // namespace kvpool::tests
