// The lifetimes of the public C++ handles: orphans, zombies and what may outlive what.
#include <algorithm>

#include "api_rig.h"

namespace api {

TEST_CASE_FIXTURE(Books, "an owner becomes an orphan with the last handle that could release it") {
  Lease seq = alloc(a, 8);
  a = {};
  ledger.check();
  seq = {};
  REQUIRE(logged.size() == 1);
  CHECK(says(logged[0], "\"a\" was dropped while it holds 2 pages of \"kv\""));
  CHECK(thrown([&] { alloc(b, 4); }).kind == Kind::orphan);
  alloc(b, 4).release();
  CHECK(kv.available() == 6);
  thrown([&] { ledger.check(); }).reclaim();
  CHECK(kv.available() == 8);
  ledger.check();
}

TEST_CASE_FIXTURE(Books, "dropping a lease, or an owner that holds nothing, is no fault") {
  alloc(a, 8);
  b = {};
  ledger.check({a, ledger.owner("b")});
  CHECK(logged.empty());
  CHECK(kv.available() == 6);
}

TEST_CASE_FIXTURE(Books, "a dropped pin holds its pages until pins are reclaimed too") {
  (void)ledger.pin({alloc(a, 8)}, "transfer");
  a.retire("done");
  auto error = thrown([&] { ledger.check(); });
  CHECK(says(error.what(), "pin \"transfer\" on \"a\" was dropped unreleased"));
  error.reclaim();
  CHECK(kv.usage().draining == 2);
  error.reclaim(/*pins=*/true);
  CHECK(kv.available() == 8);
}

TEST_CASE_FIXTURE(Books, "the step check names the forgotten, the closed and the lingering") {
  alloc(a, 4);
  CHECK(thrown([&] { ledger.check({b}); }).owner == "a");
  ledger.check({a, b});
  thrown([&] { a.close(); }).reclaim();
  CHECK((a.ended() && a.reason() == "reclaimed as an orphan"));
  ledger.check({a});
  CHECK(thrown([&] { ledger.check({a}); }).kind == Kind::zombie);
}

TEST_CASE_FIXTURE(Books, "a stalled pin is logged once, even by a check that throws") {
  Pin pin = ledger.pin({alloc(a, 4)}, "transfer", /*timeout=*/0);
  while (logged.empty()) CHECK_THROWS_AS(ledger.check({}), kvpool::OwnershipError);
  ledger.check({a});
  CHECK(logged.size() == 1);
  CHECK(says(logged[0], "pin \"transfer\" has been in flight"));
  pin.release();
}

TEST_CASE("the log may call the ledger, and may throw") {
  kvpool::Pool* pool = nullptr;
  int64_t held = 0;
  kvpool::Ledger ledger([&](const std::string&) {
    held = pool->usage().held;
    throw std::runtime_error("the disk is full");
  });
  kvpool::Pool kv = ledger.kv_pool("kv", 8, 4);
  pool = &kv;
  ledger.alloc(ledger.owner("a"), {{kv, 8}});
  CHECK(held == 2);
  CHECK_THROWS_AS(ledger.check(), kvpool::OwnershipError);
}

// ASan is the judge of each order.
TEST_CASE("handles and errors outlive their ledger, and go in any order") {
  int order[] = {0, 1, 2, 3, 4};
  do {
    std::shared_ptr<void> kept[5];
    auto keep = []<class T>(T value) { return std::make_shared<T>(value); };
    Lease seq;
    {
      kvpool::Ledger ledger([](const std::string&) {});
      kvpool::Pool kv = ledger.kv_pool("kv", 8, 4);
      kvpool::PrefixCache cache({kv});
      Owner owner = ledger.owner("a");
      seq = ledger.alloc(owner, {{kv, 8}})[0];
      ledger.commit({seq}, 8);
      cache.insert({seq}, std::vector<int64_t>(8, 1));
      kept[0] = keep(kv);
      kept[1] = keep(cache);
      kept[2] = keep(ledger.pin({owner}, "forward"));
      kept[3] = keep(thrown([&] { owner.close(); }));
    }
    seq.release();
    CHECK(std::static_pointer_cast<kvpool::Pool>(kept[0])->usage().draining == 2);
    kept[4] = keep(std::move(seq));
    for (int index : order) kept[index].reset();
  } while (std::ranges::next_permutation(order).found);
}

}  // namespace api
