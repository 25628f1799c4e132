// A short scheduler on kvpool's books, and then a bug of the kind that they catch.
#include <kvpool/kvpool.h>

#include <iostream>
#include <numeric>

struct Request {
  kvpool::Owner owner;
  kvpool::Lease seq, row;
};

struct Scheduler {
  kvpool::Ledger ledger;
  kvpool::Pool kv = ledger.kv_pool("kv", /*pages=*/128, /*page_size=*/16);
  kvpool::Pool rows = ledger.slot_pool("rows", /*slots=*/8);
  kvpool::PrefixCache cache{{kv}};
  std::vector<Request> running;

  void admit(const std::string& id, const std::vector<int64_t>& prompt) {
    Request request;
    request.owner = ledger.owner(id);
    try {
      request.seq = cache.match(request.owner, prompt)[0];
      ledger.extend({request.seq}, std::ssize(prompt) - request.seq.tokens());
      request.row = ledger.alloc(request.owner, {{rows}})[0];
    } catch (const kvpool::PoolExhausted& error) {
      request.owner.retire("no room");
      std::cout << id << " is refused: " << error.what() << "\n";
      return;
    }
    std::cout << id << " is admitted with " << request.seq.committed() << " tokens cached\n";
    forward({request.seq}, request.seq.tokens() - request.seq.committed());
    cache.insert({request.seq}, prompt);
    running.push_back(request);
  }

  void forward(const std::vector<kvpool::Lease>& seqs, int64_t tokens) {
    kvpool::Pin pin = ledger.pin(seqs, "forward");
    // The model runs here, on the scheduler's own tensors, at each sequence's pages().
    ledger.commit(seqs, tokens);
    pin.release();
  }

  void step() {
    std::erase_if(running, [](const Request& request) { return request.owner.ended(); });
    std::vector<kvpool::Owner> live;
    std::vector<kvpool::Lease> seqs;
    for (const Request& request : running) {
      live.push_back(request.owner);
      seqs.push_back(request.seq);
    }
    ledger.check(live);
    ledger.extend(seqs, 1);
    forward(seqs, 1);
  }
};

void reject(const Request& request) { request.owner.retire("grammar rejected a token"); }

void on_transfer_done(const Request& request, const kvpool::Pin& transfer) {
  transfer.release();
  request.seq.release();  // the bug: `reject` has released it already
}

int main() {
  Scheduler scheduler;
  std::vector<int64_t> prompt(1000);
  std::iota(prompt.begin(), prompt.end(), 0);
  scheduler.admit("req-16", prompt);
  scheduler.admit("req-17", prompt);
  scheduler.admit("req-18", std::vector<int64_t>(5000, 7));
  for (int i = 0; i < 8; ++i) scheduler.step();
  scheduler.running[0].owner.retire("finished");

  Request request = scheduler.running[1];
  kvpool::Pin transfer = scheduler.ledger.pin({request.owner}, "transfer");
  reject(request);
  std::cout << scheduler.kv.usage().draining << " pages wait for the transfer\n";
  try {
    on_transfer_done(request, transfer);
  } catch (const kvpool::OwnershipError& error) {
    std::cout << error.what() << "\n";
    scheduler.step();
    scheduler.ledger.audit();
    return scheduler.kv.available() == scheduler.kv.usage().capacity ? 0 : 1;
  }
  return 1;
}
