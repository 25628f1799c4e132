// Random traffic over a Blocks that is too small for it, with every word that a pass reads checked.
#include "blocks_rig.h"

namespace api {
namespace {

class Walk {
 public:
  Walk(Machine& machine, const Model& model, unsigned seed)
      : engine_(machine, model), random_(seed) {}

  // Gives the cache the evidence to leave LRU.
  Walk& teach() {
    for (int i = 0; i < 300; ++i) {
      requests_.push_back(engine_.admit(prompt(i % 2 ? 100 + i : 100, 5)));
      Request& request = requests_.back();
      if (!request.done()) engine_.compute(request, 4), engine_.cache_so_far(request);
      engine_.step(), end(0);
    }
    return *this;
  }

  // Returns the digest.
  uint64_t run(int steps) {
    for (int step = 0; step < steps; ++step) {
      CAPTURE(step);
      try {
        act();
      } catch (const kvpool::PoolExhausted&) {
        ++refused_;
        if (below(2)) end(below(requests_.size()));
      }
      if (below(3) == 0) note(engine_.step());
      engine_.ledger.audit();
      if (below(40) == 0) REQUIRE(engine_.wrong_words() == 0);
    }
    CHECK(engine_.wrong_words() == 0);
    CHECK((refused_ > 0 && host_hits_ > 0 && restores_ > 0 && copies_aside_ > 0));
    while (!requests_.empty()) end(0);
    engine_.cache.clear();
    CHECK(engine_.blocks.usage().free == engine_.model.blocks);
    CHECK(engine_.host.usage().free == engine_.model.host_blocks);
    return engine_.ledger.digest();
  }

 private:
  int64_t below(int64_t limit) { return limit ? random_() % limit : 0; }
  void note(const CopyPlan& plan) { copies_aside_ += blocks_in(plan, Op::save_aside); }

  void act() {
    if (requests_.empty() || (requests_.size() < 4 && below(5) == 0)) return admit();
    size_t i = below(requests_.size());
    Request& request = requests_[i];
    int64_t choice = below(100);
    if (choice < 8) return end(i);
    if (choice < 9) return below(3) ? sleep() : engine_.cache.clear();
    if (choice < 11) return engine_.trample();
    if (request.leases.empty()) {
      request.leases = request.backup.restore();
      return void(++restores_);
    }
    if (choice < 20) return engine_.retract(request, below(2));
    if (choice < 26) return requests_.push_back(engine_.fork(request));
    request.done() == std::ssize(request.ids) ? end(i) : advance(request);
  }

  // Prompts part ways at different depths, some of them inside a page.
  void admit() {
    Ids ids = prompt(0, 5 + below(20));
    for (int64_t topic = below(5), at = 3 * topic; at < std::ssize(ids); ++at) ids[at] = -topic;
    int64_t limit = below(4) ? 100 : below(20);
    kvpool::Probe probe = engine_.cache.probe(ids, "", limit);
    requests_.push_back(engine_.admit(ids, limit));
    REQUIRE(requests_.back().done() == probe.tokens);
    host_hits_ += probe.on_host > 0;
  }

  void advance(Request& request) {
    int64_t tokens = below(3) ? 4 - request.done() % 4 : 1 + below(6);
    engine_.schedule(request, std::min(tokens, std::ssize(request.ids) - request.done()));
    bool is_cached = request.done() % 4 == 0 && below(4);
    bool is_early = engine_.model.cache.lend_checkpoints && below(2);
    if (is_cached && is_early) engine_.cache_so_far(request, /*before_pass=*/true);
    note(engine_.step());
    if (is_cached && !is_early) engine_.cache_so_far(request);
  }

  void sleep() {
    for (size_t i = requests_.size(); i--;) {
      if (!requests_[i].leases.empty() || requests_[i].backup.kept()) end(i);
    }
    engine_.ledger.sleep(/*keep_host_cache=*/below(2));
    engine_.step();
    engine_.machine.finish();
    for (int32_t block = 1; block <= engine_.model.blocks; ++block) {
      for (int i = 0; i < 8; ++i) engine_.machine.word(block, i) = 0xBAD;
    }
    engine_.ledger.wake();
  }

  void end(size_t i) {
    requests_[i].owner.retire("done");
    requests_.erase(requests_.begin() + i);
  }

  Engine engine_;
  std::mt19937 random_;
  std::vector<Request> requests_;
  int64_t refused_ = 0, host_hits_ = 0, restores_ = 0, copies_aside_ = 0;
};

TEST_CASE("in a random walk over Blocks the books add up, and both workers read the right bytes") {
  for (unsigned seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    Model model{
        .blocks = 20 + seed % 3 * 4,
        .host_blocks = 24 + seed % 5 * 12,
        .local = seed & 1 ? kvpool::Attention{.chunk = 8} : kvpool::Attention{.window = 5},
        .cache = {
            .events = true, .lend_checkpoints = bool(seed & 2), .replace_idle = bool(seed & 4)}};
    Plain plain(model.blocks, model.host_blocks);
    Gpu gpu(model.blocks, model.host_blocks, {.is_strict = seed % 3 == 0});
    auto digest = [&](Machine& machine) {
      Walk walk(machine, model, seed);
      return (seed % 3 == 1 ? walk : walk.teach()).run(1000);
    };
    CHECK(digest(plain) == digest(gpu));
    CHECK(gpu.damage.empty());
    CHECK(gpu.copier->synchronize().empty());
  }
}

}  // namespace
}  // namespace api
