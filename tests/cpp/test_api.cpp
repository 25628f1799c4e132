// Sequences, slots and the prefix cache, through the public C++ header.
#include "api_rig.h"

namespace api {

TEST_CASE_FIXTURE(Books, "an allocation across pools gets everything or nothing") {
  CHECK(ledger.alloc(a, {{kv, 5}, {rows}})[1].slot() == 1);
  uint64_t digest = ledger.digest();
  auto error = thrown<kvpool::PoolExhausted>([&] { ledger.alloc(b, {{kv, 4}, {rows}}); });
  CHECK(error.pool == "rows");
  CHECK((error.wanted == 1 && error.available == 0 && !error.never_fits));
  CHECK(thrown<kvpool::PoolExhausted>([&] { alloc(b, 33); }).never_fits);
  CHECK(kv.usage() == Usage{8, 2, 0, 0, 6});
  CHECK(ledger.digest() == digest);
}

TEST_CASE_FIXTURE(Books, "speculation extends, commits what was accepted and cuts the rest") {
  Lease x = alloc(a, 4), y = alloc(b, 4);
  CHECK_THROWS_AS(ledger.extend({x, y}, 13), kvpool::PoolExhausted);
  ledger.extend({x, y}, {8, 1});
  ledger.commit({x, y}, {6, 5});
  CHECK((x.tokens() == 12 && y.tokens() == 5 && y.committed() == 5));
  CHECK(x.committed_pages(4, 6) == std::vector{x.pages()[1]});
  CHECK(thrown([&] { x.committed_pages(0, 7); }).kind == Kind::uncommitted);
  CHECK_THROWS_AS(x.truncate(5), std::invalid_argument);
  x.truncate(6);
  CHECK(kv.available() == 4);
  ledger.audit();
}

TEST_CASE_FIXTURE(Books, "an abort keeps pinned pages until the work ends") {
  Lease seq = alloc(a, 8);
  Pin pin = ledger.pin({a}, "forward");
  CHECK(a.retire("client went away"));
  CHECK(!a.retire("again"));
  CHECK(a.reason() == "client went away");
  ledger.commit({seq}, 8);
  CHECK(kv.usage() == Usage{8, 0, 2, 0, 6});
  CHECK(thrown<kvpool::PoolExhausted>([&] { alloc(b, 32); }).draining == 2);
  pin.release();
  CHECK((pin.released() && seq.released() && kv.available() == 8));
  CHECK(thrown([&] { pin.release(); }).kind == Kind::double_release);
}

TEST_CASE_FIXTURE(Books, "a move spends the token and keeps the pages") {
  Lease seq = alloc(a, 8);
  auto pages = seq.pages();
  Lease heir = seq.move_to(b);
  a.close();
  CHECK(heir.pages() == pages);
  CHECK(heir.owner().id() == "b");
  CHECK(thrown([&] { seq.pages(); }).kind == Kind::use_after_release);
  CHECK(thrown([&] { alloc(a, 1); }).kind == Kind::use_after_release);
}

TEST_CASE_FIXTURE(Books, "a fork shares whole committed pages and no others") {
  Lease seq = alloc(a, 12);
  ledger.commit({seq}, 10);
  CHECK(says(refusal([&] { seq.fork(b, 10); }), "multiple of the page size, 4, got 10"));
  CHECK(says(refusal([&] { seq.fork(b); }), "only a pool of Blocks can fork inside a page"));
  CHECK(thrown([&] { seq.fork(b, 12); }).kind == Kind::uncommitted);
  CHECK(seq.fork(b, 8).pages() == seq.committed_pages(0, 8));
  a.retire("done");
  CHECK(kv.usage().held == 2);
}

TEST_CASE_FIXTURE(Books, "a window gives up the pages behind it") {
  Lease seq = ledger.alloc(a, {{ledger.kv_pool("local", 3, 4, 4), 12}})[0];
  ledger.commit({seq}, 12);
  ledger.extend({seq}, 1);
  CHECK((seq.pages()[1] == 0 && seq.pages()[2] != 0));
}

TEST_CASE_FIXTURE(Books, "the cache serves a committed prefix under its own salt") {
  kvpool::PrefixCache cache({kv});
  std::vector<int64_t> ids(9, 7);
  Lease seq = alloc(a, 9);
  CHECK(thrown([&] { cache.insert({seq}, ids); }).kind == Kind::uncommitted);
  ledger.commit({seq}, 9);
  cache.insert({seq}, ids, "tenant");
  auto pages = seq.committed_pages(0, 8);
  a.retire("done");
  CHECK(kv.usage() == Usage{8, 0, 0, 2, 6});
  CHECK((cache.peek(ids) == 0 && cache.peek(ids, "tenant") == 8));
  CHECK(cache.match(b, ids, "tenant")[0].pages() == pages);
  cache.forget("another tenant");
  Lease hit = cache.match(b, ids, "tenant")[0];
  CHECK_THROWS_AS(cache.insert({hit}, std::span(ids).first(8), "other"), std::invalid_argument);
  cache.forget("tenant");
  cache.insert({hit}, std::span(ids).first(8));
  CHECK(cache.peek(ids, "tenant") == 0);
  cache.clear();
  CHECK(cache.peek(ids, "tenant") == 0);
  ledger.audit();
}

TEST_CASE_FIXTURE(Books, "bad arguments are named and change nothing") {
  Books other;
  Lease seq = alloc(a, 4), row = ledger.alloc(a, {{rows}})[0];
  uint64_t digest = ledger.digest();
  CHECK(says(refusal([&] { Lease().release(); }), "lease handle is empty"));
  CHECK(says(refusal([&] { ledger.alloc(a, {{other.kv, 1}}); }), "pool belongs to another"));
  CHECK(says(refusal([&] { seq.move_to(other.a); }), "owner belongs to another"));
  CHECK(says(refusal([&] { other.ledger.commit({seq}, 1); }), "lease belongs to another"));
  CHECK(says(refusal([&] { ledger.extend({row}, 1); }), "of a KV pool, got one of \"rows\""));
  CHECK(says(refusal([&] { seq.slot(); }), "of a slot pool, got one of \"kv\""));
  CHECK(says(refusal([&] { ledger.extend({seq}, {1, 2}); }), "one count for each"));
  CHECK(says(refusal([&] { ledger.alloc(b, {{rows, 2}}); }), "takes no count"));
  CHECK(says(refusal([&] { alloc(b, -1); }), "got -1"));
  CHECK(says(refusal([&] { ledger.owner("a"); }), "still open"));
  CHECK(says(refusal([&] { ledger.kv_pool("kv", 8, 0); }), "page_size"));
  CHECK(says(refusal([&] { kvpool::PrefixCache({kv, rows}); }), "nothing to cache"));
  CHECK(ledger.digest() == digest);
  ledger.audit();
}

// Outside doctest's own functions, whose names would be in the story.
void reject(const Owner& owner) { owner.retire("grammar"); }

TEST_CASE_FIXTURE(Books, "a double release tells the caller's own lines") {
  Lease seq = alloc(a, 8);
  reject(a);
  auto error = thrown([&] { seq.release(); });
  std::string line = std::to_string(__LINE__ - 1);
  CHECK((error.kind == Kind::double_release && error.owner == "a"));
  CHECK(says(error.what(), "2 pages of \"kv\" held by \"a\" were released twice\n"));
  CHECK(says(error.what(), "reject, by retire(\"grammar\")\n"));
  CHECK(says(error.what(), "released again  test_api.cpp:" + line));
}

TEST_CASE_FIXTURE(Books, "a wrapper passes on its own caller's line") {
  kvpool::PrefixCache cache{{kv}};
  kvpool::Site site = kvpool::Site::current();
  Lease seq = cache.match(a, std::vector<int64_t>{1}, {}, site)[0];
  cache.insert({seq}, {}, {}, site);
  seq.fork(b, 0, site);
  std::vector<kvpool::Holder> holders = ledger.holders();
  CHECK((holders.at(0).site.line() == site.line() && holders.at(1).site.line() == site.line()));
}

}  // namespace api
