// A model with attention and a recurrent state. One request is retracted to the host to make room
// for another, and then restored: its answer must be that of a request that was left alone.
#include <kvpool/kvpool.h>

#include <iostream>
#include <numeric>

#include "worker.h"

constexpr int kBlocks = 10, kHostBlocks = 32, kPageSize = 8;

struct Request {
  kvpool::Owner owner;
  std::vector<int64_t> ids;
  std::vector<kvpool::Lease> leases;  // its sequence and its state
};

// The model. Each token reads the state and the KV of all tokens before it, so one wrong word in
// either changes the answer.
int64_t forward(Worker& worker, const std::vector<int32_t>& pages, int32_t slot,
                std::span<const int64_t> ids, int64_t from) {
  auto kv = [&](int64_t at) -> auto& {
    return worker.device[pages[at / kPageSize]][at % kPageSize];
  };
  uint64_t& state = worker.device[slot][0];
  for (int64_t at = from; at < std::ssize(ids); ++at) {
    kv(at) = state + ids[at];
    for (int64_t earlier = 0; earlier <= at; ++earlier) state = state * 1'000'003 + kv(earlier);
  }
  return state % 50'000;
}

struct Scheduler {
  kvpool::Ledger ledger;
  kvpool::Blocks blocks{ledger, kBlocks};
  kvpool::Pool kv = blocks.kv_pool("kv", kPageSize), states = blocks.state_pool("states");
  kvpool::HostStore host = blocks.host_store(kHostBlocks);
  kvpool::PrefixCache cache{{kv, states}, {.host = host}};
  Worker worker{kBlocks, kHostBlocks};

  Request admit(const std::string& id, int64_t first_id, int64_t tokens) {
    Request request{ledger.owner(id), std::vector<int64_t>(tokens), {}};
    std::iota(request.ids.begin(), request.ids.end(), first_id);
    request.leases = cache.match(request.owner, request.ids);
    return request;
  }

  // Computes the tokens that the request lacks, and samples one more.
  void step(Request& request) {
    const kvpool::Lease &seq = request.leases[0], &state = request.leases[1];
    int64_t done = seq.committed(), tokens = std::ssize(request.ids) - done;
    ledger.extend(request.leases, tokens);
    worker.run(blocks.take_plan());
    request.ids.push_back(forward(worker, seq.pages(), state.slot(), request.ids, done));
    ledger.commit(request.leases, tokens);
  }

  // The request goes on, so the cache gets a copy of its state.
  void cache_prompt(const Request& request) {
    cache.insert({.seqs = {request.leases[0]},
                  .token_ids = std::span(request.ids).first(request.leases[0].committed()),
                  .checkpoint = {request.leases[1].fork(request.owner)}});
  }
};

std::vector<int64_t> undisturbed(int steps) {
  Scheduler scheduler;
  Request request = scheduler.admit("alone", 100, 32);
  for (int i = 0; i < steps; ++i) scheduler.step(request);
  request.owner.retire("finished");
  return request.ids;
}

int main() {
  Scheduler scheduler;
  Request first = scheduler.admit("req-1", 100, 32);
  scheduler.step(first);
  scheduler.cache_prompt(first);
  for (int i = 0; i < 3; ++i) scheduler.step(first);

  Request second = scheduler.admit("req-2", 900, 72);
  kvpool::Lease backup;
  try {
    scheduler.step(second);
  } catch (const kvpool::PoolExhausted& error) {
    std::cout << "req-2 is short: " << error.what() << "\n";
    int64_t held = scheduler.kv.usage().held, free = scheduler.host.usage().free;
    backup = scheduler.host.save(first.owner);
    std::cout << "req-1 is retracted: " << held - scheduler.kv.usage().held << " blocks, of which "
              << free - scheduler.host.usage().free << " were not yet on the host\n";
    scheduler.step(second);
  }
  second.owner.retire("finished");

  first.leases = backup.restore();
  std::cout << "req-1 is restored with " << first.leases[0].committed() << " tokens\n";
  for (int i = 0; i < 4; ++i) scheduler.step(first);
  first.owner.retire("finished");
  bool same = first.ids == undisturbed(8);
  std::cout << "its answer is " << (same ? "the same as" : "NOT that of")
            << " an undisturbed run\n";

  scheduler.ledger.check({});
  scheduler.ledger.audit();
  return same ? 0 : 1;
}
