// Blocks, states, backups and the host tier through the public headers, on the example's worker.
#include "blocks_rig.h"

namespace api {
namespace {

using kvpool::CacheEvent;

struct OnPlainMemory {
  Plain plain{24, 48};
};
struct Hybrid : OnPlainMemory, Engine {
  explicit Hybrid(const Model& model = {}) : Engine(plain, model) {}

  Request computed(int64_t topic, int64_t tokens) {
    Request request = admit(prompt(topic, 20));
    compute(request, tokens);
    return request;
  }
};

template <class Error>
void throws(Kind kind, const std::function<void()>& call) {
  CHECK(thrown<Error>(call).kind == kind);
}

TEST_CASE_FIXTURE(Hybrid, "a worker that follows the manual gets the right bytes from every op") {
  use_every_op(*this);
  CHECK(wrong_words() == 0);
  CHECK(words_read() > 0);
}

TEST_CASE("a worker that skips any one kind of step gets wrong bytes") {
  struct Careless : Machine {
    void run(const CopyPlan& plan) override {
      CopyPlan rest = plan;
      for (CopyPlan::Step& step : rest.steps) {
        if (step.op == skipped) step = {Op::zero, 0, {}};
      }
      plain.run(rest);
    }
    void launch(std::function<void()> pass) override { pass(); }
    void finish() override {}
    uint64_t& word(int32_t block, int64_t index) override { return plain.word(block, index); }

    Op skipped;
    Plain plain{24, 48};
  };
  for (Op op : {Op::zero, Op::copy, Op::save, Op::save_aside, Op::load, Op::wait}) {
    CAPTURE(op);
    Careless machine;
    machine.skipped = op;
    Engine engine(machine);
    use_every_op(engine);
    CHECK(engine.wrong_words() > 0);
  }
}

TEST_CASE_FIXTURE(Hybrid, "plans are numbered, and zero only the states that ask for it") {
  Owner owner = ledger.owner("req");
  ledger.alloc(owner, {{blocks.state_pool("raw", /*zero=*/false)}, {states, 0, false}, {full, 5}});
  CHECK(step().empty());
  for (uint64_t number : {0, 1}) {
    int32_t slot = ledger.alloc(owner, {{states}})[0].slot();
    CopyPlan plan = step();
    CHECK(plan.number == number);
    CHECK(plan.steps == std::vector<CopyPlan::Step>{{Op::zero, 0, {slot}}});
  }
  CHECK(blocks.usage() == Usage{24, 6, 0, 0, 18});
  auto error = thrown<kvpool::PoolExhausted>([&] { ledger.alloc(owner, {{states}, {full, 72}}); });
  CHECK((error.pool == blocks.name() && error.wanted == 19));
  CHECK(step().empty());
}

TEST_CASE("a chunked sequence gives up the chunks before its own") {
  Hybrid engine({.local = {.chunk = 8}});
  Request request = engine.computed(1, 9);
  engine.compute(request, 1);
  CHECK(std::ranges::count(request.leases[1].pages(), 0) == 4);
  CHECK(engine.wrong_words() == 0);
}

TEST_CASE_FIXTURE(Hybrid, "a fork inside a page shares the whole pages and copies the last") {
  Request parent = computed(1, 7), child = fork(parent);
  auto pages = parent.leases[0].pages(), forked = child.leases[0].pages();
  CHECK((forked[0] == pages[0] && forked[1] != pages[1]));
  CHECK(parent.leases[0].fork(child.owner, 5).committed() == 5);
  CHECK(blocks_in(step(), Op::copy) == 5);  // of the window, both pages in the cache's last one
  child.ids[7] = -1;
  for (Request* request : {&parent, &child, &parent, &child}) compute(*request, 1);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Hybrid, "a state in flight can be captured, and the capture cached") {
  Request request = computed(1, 8);
  Lease state = request.leases[2];
  Pin pin = ledger.pin({state}, "decode");
  throws<kvpool::InFlightError>(Kind::in_flight, [&] { state.fork(request.owner); });
  Lease capture = state.capture(request.owner);
  CHECK((capture.tokens() == 8 && capture.slot() != state.slot()));
  cache.insert({.seqs = {request.leases[0], request.leases[1]},
                .token_ids = prompt(1, 8),
                .checkpoint = {capture}});
  CHECK(capture.released());
  compute(request, 1);
  pin.release();
  Request hit = admit(prompt(1, 9));
  REQUIRE(hit.done() == 8);
  compute(hit, 1);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Hybrid, "a backup with keep_shared copies only what nobody else holds") {
  Request parent = computed(1, 9), child = fork(parent);
  step();
  for (bool keep_shared : {true, false}) {
    retract(child, keep_shared);
    CHECK(child.backup.kept() == (keep_shared ? 6 : 0));
    CHECK(blocks_in(step(), Op::save) == (keep_shared ? 3 : 9));
    CHECK(host.usage().held == (keep_shared ? 3 : 9));
    trample();
    restore(child);
  }
  compute(child, 1);
  CHECK(host.available() == 48);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Hybrid, "a restore that does not fit keeps the backup, which can change owner") {
  Request request = computed(1, 8);
  retract(request);
  Owner heir = ledger.owner("heir");
  Lease hog = ledger.alloc(heir, {{full, 80}})[0];
  CHECK_THROWS_AS(request.backup.restore(), kvpool::PoolExhausted);
  hog.release();
  Lease moved = request.backup.move_to(heir);
  request.leases = moved.restore();
  CHECK(request.leases[2].owner().id() == "heir");
  throws<kvpool::UseAfterReleaseError>(Kind::use_after_release, [&] { moved.restore(); });
  compute(request, 1);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Hybrid, "probe says what a match takes from each tier, within a limit") {
  Request request = computed(1, 4);
  cache_so_far(request);
  compute(request, 4);
  cache_so_far(request);
  request.owner.retire("done");
  Ids ids = prompt(1, 12);
  CHECK((cache.probe(ids).tokens == 8 && cache.probe(ids).on_host == 0));
  CHECK(cache.probe(ids, "", 7).tokens == 4);
  trample();
  kvpool::Probe probe = cache.probe(ids);
  CHECK((probe.tokens == 8 && probe.on_host == 8 && probe.known == 8));
  CHECK(probe.needs == std::vector<int64_t>{2, 2, 1});
  Request hit = admit(ids, 7);
  CHECK(hit.done() == 4);
  compute(hit, 8);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Hybrid, "an insert can leave out the ids that are known, and the windows") {
  Request request = computed(1, 8);
  kvpool::Insertion insertion{.seqs = {request.leases[0], request.leases[1]},
                              .token_ids = std::span(request.ids).subspan(4, 4),
                              .start = 4,
                              .windows = kvpool::Windows::none};
  CHECK_THROWS_AS(cache.insert(insertion), std::invalid_argument);
  cache.insert({.seqs = insertion.seqs, .token_ids = prompt(1, 4), .windows = insertion.windows});
  cache.insert(insertion);
  CHECK(cache.probe(request.ids).known == 8);
  CHECK(host.usage().cached == 2);
  insertion.windows = kvpool::Windows::last;
  cache.insert(insertion);
  CHECK(host.usage().cached == 4);
}

TEST_CASE("what is inserted before its pass goes to the host after it") {
  Hybrid engine({.cache = {.page_size = 8, .lend_checkpoints = true, .replace_idle = true}});
  Request request = engine.admit(prompt(1, 20));
  engine.schedule(request, 8);
  engine.cache_so_far(request, /*before_pass=*/true);
  Request beside = engine.admit(prompt(1, 20));
  CHECK(beside.leases[2].slot() == request.leases[2].slot());
  CHECK(blocks_in(engine.step(), Op::save_aside) == 0);
  CHECK(blocks_in(engine.step(), Op::save_aside) == 7);
  request.owner.retire("done");
  beside.owner.retire("done");
  engine.trample();
  Request hit = engine.admit(prompt(1, 20));
  REQUIRE(hit.done() == 8);
  engine.compute(hit, 4);
  CHECK(says(refusal([&] { engine.cache_so_far(hit); }), "multiple of the page size, 8"));
  CHECK(engine.wrong_words() == 0);
}

TEST_CASE("events tell what each tier stored and removed") {
  Hybrid engine({.cache = {.events = true}});
  Request request = engine.computed(1, 4);
  engine.cache_so_far(request);
  std::vector<CacheEvent> first = engine.cache.take_events();
  REQUIRE(first.size() == 2);
  CHECK((first[0].kind == CacheEvent::Kind::stored && first[0].tier == CacheEvent::Tier::device));
  CHECK((first[0].token_ids == prompt(1, 4) && !first[0].parent));
  CHECK((first[1].tier == CacheEvent::Tier::host && first[1].hashes == first[0].hashes));
  engine.compute(request, 4);
  engine.cache_so_far(request);
  CHECK(engine.cache.take_events().at(0).parent == first[0].hashes.at(0));
  request.owner.retire("done");
  engine.trample();
  CHECK(engine.cache.take_events().at(0).kind == CacheEvent::Kind::removed);
  engine.cache.clear();
  CHECK(engine.cache.take_events().at(0).kind == CacheEvent::Kind::cleared);
}

TEST_CASE_FIXTURE(Hybrid, "a sleep keeps backups, and the host tier only if asked") {
  Request request = computed(1, 8);
  cache_so_far(request);
  throws<kvpool::InFlightError>(Kind::in_flight, [&] { ledger.sleep(); });
  retract(request);
  ledger.sleep(/*keep_host_cache=*/true);
  CHECK(says(thrown<std::runtime_error>([&] { request.backup.restore(); }).what(), "asleep"));
  CHECK(says(thrown<std::runtime_error>([&] { ledger.wake(); }).what(), "never taken"));
  step();
  plain.finish();
  for (Worker::Block& block : plain.worker.device) block.fill(1);
  ledger.wake();
  CHECK(cache.probe(request.ids).on_host == 8);
  ledger.sleep();
  ledger.wake();
  CHECK(cache.peek(request.ids) == 0);
  restore(request);
  compute(request, 1);
  CHECK(wrong_words() == 0);
}

TEST_CASE_FIXTURE(Books, "holders are listed oldest first, with the caller's lines") {
  Lease seq = ledger.alloc(a, {{kv, 8}})[0];
  unsigned line = __LINE__ - 1;
  Pin pin = ledger.pin({a}, "send");
  std::vector<kvpool::Holder> holders = ledger.holders();
  REQUIRE(holders.size() == 2);
  CHECK((!holders[0].is_pin && holders[0].id == "a" && holders[0].site.line() == line));
  CHECK((holders[0].holdings.at(0).pool == "kv" && holders[0].holdings[0].amount == 2));
  CHECK((holders[1].is_pin && holders[1].id == "send" && holders[1].owners.at(0) == "a"));
  pin = {};
  CHECK(ledger.holders().at(1).orphaned);
}

TEST_CASE_FIXTURE(Hybrid, "each kind of mistake has a class of its own") {
  Request request = computed(1, 4);
  Pin pin = ledger.pin({request.owner}, "forward");
  throws<kvpool::InFlightError>(Kind::in_flight, [&] { host.save(request.owner); });
  pin.release();
  throws<kvpool::DoubleReleaseError>(Kind::double_release, [&] { pin.release(); });
  ledger.extend(request.leases, 1);
  throws<kvpool::UncommittedError>(Kind::uncommitted, [&] { host.save(request.owner); });
  throws<kvpool::OrphanError>(Kind::orphan, [&] { ledger.check({}); });
  thrown<kvpool::OrphanError>([&] { ledger.check(); }).reclaim();
  throws<kvpool::UseAfterReleaseError>(Kind::use_after_release, [&] { request.done(); });
  throws<kvpool::ZombieError>(Kind::zombie, [&] { ledger.check({request.owner}, 0); });
}

TEST_CASE_FIXTURE(Hybrid, "a call on the wrong kind of lease, pool or store changes nothing") {
  Books other;
  Request request = computed(1, 4), saved = computed(2, 4);
  retract(saved);
  step();
  Owner owner = request.owner, plain_owner = ledger.owner("plain");
  Lease seq = request.leases[0], state = request.leases[2], backup = saved.backup;
  ledger.alloc(plain_owner, {{ledger.kv_pool("own", 2, 4), 4}});
  uint64_t digest = ledger.digest();
  CHECK(says(refusal([&] { seq.capture(owner); }), "of a state pool, got one of \"full\""));
  CHECK(says(refusal([&] { seq.restore(); }), "expected a backup"));
  CHECK(says(refusal([&] { state.kept(); }), "expected a backup"));
  CHECK(says(refusal([&] { state.pages(); }), "of a KV pool"));
  CHECK(says(refusal([&] { state.fork(owner, 4); }), "of a KV pool"));
  CHECK(says(refusal([&] { backup.fork(owner); }), "got one of \"host\""));
  CHECK(says(refusal([&] { backup.tokens(); }), "got one of \"host\""));
  CHECK(says(refusal([&] { ledger.extend({backup}, 1); }), "got one of \"host\""));
  CHECK(says(refusal([&] { cache.insert({.checkpoint = {backup}}); }), "must be a state"));
  CHECK(says(refusal([&] { cache.insert({.start = -1}); }), "start"));
  CHECK(says(refusal([&] { cache.match_up_to(owner, request.ids, -1); }), "limit"));
  CHECK(says(refusal([&] { cache.take_events(); }), "keeps no events"));
  CHECK(says(refusal([&] { host.save(plain_owner); }), "none of their pools"));
  CHECK(says(refusal([&] { host.save(other.a); }), "owner belongs to another"));
  CHECK(says(refusal([&] { kvpool::PrefixCache({other.kv}, {.host = host}); }), "store belongs"));
  CHECK(says(refusal([&] { kvpool::HostStore().save(owner); }), "handle is empty"));
  CHECK(says(refusal([&] { blocks.host_store(1); }), "already has a host store"));
  CHECK(says(refusal([&] { blocks.kv_pool("both", 4, {.window = 4, .chunk = 4}); }), "not both"));
  CHECK(says(refusal([&] { kvpool::Blocks(ledger, 0); }), "count"));
  CHECK(ledger.digest() == digest);
  CHECK(step().empty());
  ledger.audit();
}

}  // namespace
}  // namespace api
