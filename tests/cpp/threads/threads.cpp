// A scheduler runs while other threads release its pins, abort its requests, make mistakes and drop
// the last handles. It has no test framework, so that the ThreadSanitizer build stays small.
#include <kvpool/kvpool.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

namespace {

using Kind = kvpool::OwnershipError::Kind;
constexpr int kRequests = 3000, kWorkers = 3, kPages = 48, kSlots = 8;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

struct Transfer {
  int number;
  kvpool::Lease seq;
  kvpool::Pin pin;
  int32_t slot;
};

class Channel {
 public:
  void send(std::optional<Transfer> transfer) {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(transfer));
    ready_.notify_one();
  }
  std::optional<Transfer> receive() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [this] { return !queue_.empty(); });
    std::optional<Transfer> transfer = std::move(queue_.front());
    queue_.pop_front();
    return transfer;
  }

 private:
  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::optional<Transfer>> queue_;
};

void pins_are_released_against_a_running_scheduler() {
  kvpool::Ledger ledger;
  kvpool::Pool kv = ledger.kv_pool("kv", kPages, 4), rows = ledger.slot_pool("rows", kSlots);
  kvpool::PrefixCache cache({kv});
  Channel channel;
  std::atomic<int> retired = 0, caught = 0;
  // Plain memory: only the pin keeps the scheduler's next write from racing with a worker's read.
  int buffers[kSlots + 1] = {};

  auto work = [&] {
    while (std::optional<Transfer> transfer = channel.receive()) {
      retired += transfer->seq.owner().retire("aborted");
      ledger.commit({transfer->seq}, 1);
      expect(kv.usage().capacity == kPages, "usage can be read from any thread");
      expect(buffers[transfer->slot] == transfer->number, "a pinned slot is not reused");
      transfer->pin.release();
      try {
        transfer->seq.release();
      } catch (const kvpool::OwnershipError& error) {
        caught += error.kind == Kind::double_release;
      }
    }
  };
  std::vector<std::jthread> workers;
  for (int i = 0; i < kWorkers; ++i) workers.emplace_back(work);

  for (int number = 0; number < kRequests;) {
    kvpool::Owner request = ledger.owner(std::to_string(number));
    std::vector<int64_t> prompt(9 + number % 17, number % 5);
    try {
      kvpool::Lease seq = cache.match(request, prompt)[0];
      int64_t missing = std::ssize(prompt) - seq.committed();
      ledger.extend({seq}, missing + 1);
      int32_t slot = ledger.alloc(request, {{rows}})[0].slot();
      buffers[slot] = number;
      ledger.commit({seq}, missing);
      cache.insert({seq}, prompt);
      channel.send(Transfer{number, seq, ledger.pin({request}, "transfer"), slot});
      if (++number % 2) retired += request.retire("finished");
    } catch (const kvpool::PoolExhausted&) {
      request.retire("no room");
      std::this_thread::yield();
    }
    ledger.check();
    if (number % 64 == 0) ledger.audit();
  }
  for (int i = 0; i < kWorkers; ++i) channel.send(std::nullopt);
  workers.clear();

  expect(retired == kRequests, "exactly one retire wins for each request");
  expect(caught == kRequests, "each double release is caught");
  expect(kv.available() == kPages && rows.available() == kSlots, "everything came back");
  ledger.check({});
  ledger.audit();
}

void orphans_are_dropped_and_reclaimed_on_any_thread() {
  constexpr int kEach = 300;
  std::atomic<int> logged = 0;
  kvpool::Ledger ledger([&](const std::string&) { ++logged; });
  kvpool::Pool kv = ledger.kv_pool("kv", kWorkers * kEach, 4);
  auto leak = [&](int worker) {
    for (int leaked = 0; leaked < kEach;) {
      try {
        kvpool::Owner request = ledger.owner(std::to_string(worker * kEach + leaked));
        ledger.alloc(request, {{kv, 4}});
        ++leaked;
        kvpool::Pin dropped = ledger.pin({request}, "lost");
      } catch (const kvpool::OwnershipError& error) {
        expect(error.kind == Kind::orphan, "the only fault is an orphan");
        error.reclaim(/*pins=*/true);
      }
    }
  };
  std::vector<std::jthread> workers;
  for (int i = 0; i < kWorkers; ++i) workers.emplace_back(leak, i);
  workers.clear();
  try {
    ledger.check();
  } catch (const kvpool::OwnershipError& error) {
    error.reclaim(/*pins=*/true);
  }
  expect(logged == 2 * kWorkers * kEach, "each dropped owner and pin is logged once");
  expect(kv.available() == kWorkers * kEach, "everything was reclaimed");
  ledger.audit();
}

void requests_are_retracted_while_another_thread_takes_plans() {
  constexpr int kEach = 200;
  kvpool::Ledger ledger;
  kvpool::Blocks blocks(ledger, 8 * kWorkers);
  kvpool::Pool kv = blocks.kv_pool("kv", 4), states = blocks.state_pool("states");
  kvpool::HostStore host = blocks.host_store(8 * kWorkers);
  kvpool::PrefixCache cache({kv, states}, {.host = host, .events = true});
  std::atomic<int> running = kWorkers;
  auto serve = [&](int worker) {
    for (int number = 0; number < kEach; ++number) {
      kvpool::Owner request = ledger.owner(std::to_string(worker));
      std::vector<int64_t> prompt(8, worker * kEach + number);
      std::vector<kvpool::Lease> leases = cache.match(request, prompt);
      ledger.extend(leases, 8);
      ledger.commit(leases, 8);
      cache.insert(
          {.seqs = {leases[0]}, .token_ids = prompt, .checkpoint = {leases[1].capture(request)}});
      expect(cache.probe(prompt).known == 4, "held pages stay cached");
      expect(host.save(request).restore()[1].committed() == 8, "a state comes back");
      request.retire("finished");
    }
    --running;
  };
  std::vector<std::jthread> workers;
  for (int i = 0; i < kWorkers; ++i) workers.emplace_back(serve, i);

  uint64_t next = 0;
  int zeroed = 0;
  for (bool is_last = false; !is_last; std::this_thread::yield()) {
    is_last = running == 0;
    kvpool::CopyPlan plan = blocks.take_plan();
    expect(plan.number == next, "plans come in order");
    next += !plan.empty();
    for (auto& step : plan.steps) zeroed += step.op == kvpool::CopyPlan::Op::zero;
    expect(ledger.holders().size() <= kWorkers, "each thread has one request");
    cache.take_events();
  }
  expect(zeroed == kWorkers * kEach, "each new state is in exactly one plan");
  expect(blocks.available() == 8 * kWorkers && host.usage().held == 0, "everything came back");
  ledger.audit();
}

}  // namespace

int main() {
  pins_are_released_against_a_running_scheduler();
  orphans_are_dropped_and_reclaimed_on_any_thread();
  requests_are_retracted_while_another_thread_takes_plans();
}
