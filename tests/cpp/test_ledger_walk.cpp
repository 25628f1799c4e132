#include <set>

#include "core/cache/prefix_cache.h"
#include "rig.h"

namespace kvpool::tests {
namespace {

// Four prompts that part ways at different depths, two of them inside a page.
std::vector<int64_t> prompt(int64_t topic, int64_t tokens) {
  std::vector<int64_t> ids(tokens);
  for (int64_t i = 2 * topic; i < tokens; ++i) ids[i] = topic;
  return ids;
}

// Returns the digest. Any token may be picked, spent or not, so many of the calls are refused.
uint64_t walk(unsigned seed) {
  CAPTURE(seed);
  std::mt19937 random(seed);
  auto below = [&](int64_t limit) { return int64_t(random() % limit); };
  core::Ledger ledger(seed % 2);
  core::UnitPool& kv = ledger.add_pool({"kv", core::Kind::kv, 24, 3, 0, 10});
  core::UnitPool& states = ledger.add_pool({"states", core::Kind::state, 5, 1, 0, 7});
  core::UnitPool& window = ledger.add_pool({"window", core::Kind::kv, 12, 3, 4, 10});
  // Each mix of pools evicts in its own way, and their order must not matter.
  std::vector<core::UnitPool*> mixes[] = {
      {&kv}, {&window}, {&kv, &window}, {&states, &kv}, {&window, &states, &kv}};
  core::Store& store = ledger.add<core::Store>("host", 200);
  core::PrefixCache cache(mixes[seed % std::size(mixes)],
                          {.host = seed > 5 ? &store : nullptr, .events = seed > 5});
  std::vector<Owner> owners(4);
  std::vector<Lease> leases;
  std::vector<core::Ref<core::Pin>> pins;
  using Pages = std::set<std::pair<const core::Pool*, core::Unit>>;
  auto add_pages = [](Pages& pages, const core::Lease& lease) {
    if (!lease.live()) return;
    for (core::Unit unit : lease.pages().held()) pages.emplace(lease.pool, unit);
  };
  std::vector<Pages> pinned;  // each pin's units, while it lasts
  int names = 0, refused = 0;
  for (Owner& owner : owners) owner = ledger.open({std::to_string(++names)}, kHere);
  leases.push_back(ledger.alloc(*owners[0], {&kv, 1}, kHere));

  // A request's start: it takes its hit, then prefills and inserts chunk by chunk.
  auto serve = [&](core::Owner& owner, std::vector<Lease>& made) {
    std::vector<int64_t> ids = prompt(below(4), below(20));
    std::string salt = below(5) ? "" : "other";
    int64_t done = cache.probe({ids}, salt, core::kMaxCount).tokens;
    if (!cache.match(owner, {ids}, salt, core::kMaxCount, made, kHere)) return;
    std::vector<core::Lease*> all, seqs;
    core::Lease* state = nullptr;
    for (Lease& lease : made) {
      REQUIRE(lease->committed() == done);
      REQUIRE(std::ranges::count(lease->pages().held(), 0) == 0);
      all.push_back(lease.get());
      (lease->kind == core::Kind::kv ? seqs.emplace_back() : state) = lease.get();
    }
    while (int64_t chunk = std::min(3 + 3 * below(2), std::ssize(ids) - done)) {
      if (!ledger.extend(all, {chunk}, kHere)) return;
      ledger.commit(all, {chunk}, kHere);
      done += chunk;
      Lease checkpoint = state && done % 3 == 0 ? ledger.fork(*state, owner, {}, kHere) : nullptr;
      core::Lease* given = checkpoint.get();
      cache.insert({seqs, {std::span(ids).first(done)}, {&given, given ? 1u : 0u}, salt}, kHere);
    }
  };

  auto act = [&](Owner& owner, core::Lease* lease) {
    std::vector<Lease> made;
    core::Want wants[] = {{below(2) ? &kv : &window, below(20)}, {&states}};
    core::Pinnable item{lease->owner.get(), lease};
    bool is_seq = lease->kind == core::Kind::kv;
    switch (below(18)) {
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
        if (is_seq) ledger.truncate(*lease, below(lease->tokens() + 1), kHere);
        break;
      case 4:
        ledger.release(*lease, kHere);
        break;
      case 5:
        made.push_back(&ledger.move(*lease, *owner, kHere));
        break;
      case 6:
        pins.push_back(ledger.pin({&item, 1}, "work", 60, kHere));
        add_pages(pinned.emplace_back(), *lease);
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
      case 10:
        if (lease->kind != core::Kind::backup) {
          auto tokens = is_seq ? std::optional(below(lease->committed() + 2)) : std::nullopt;
          if (core::Lease* child = ledger.fork(*lease, *owner, tokens, kHere))
            made.push_back(child);
        }
        break;
      case 11:
      case 12:
        serve(*owner, made);
        break;
      case 13:
        // Any ids at all: the books must survive a caller who lies about them.
        if (is_seq) cache.insert({{&lease, 1}, {prompt(below(4), below(12))}, {}, ""}, kHere);
        break;
      case 14:
        if (below(20) == 0) cache.clear();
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
    Pages busy;
    for (auto& pages : pinned) busy.insert(pages.begin(), pages.end());
    for (Owner& holder : owners) {
      for (core::Lease& held : holder->leases) add_pages(busy, held);
    }
    for (core::UnitPool* pool : {&kv, &window, &states}) {
      int64_t taken = std::ranges::count(busy, pool, &Pages::value_type::first);
      REQUIRE(pool->stock.available() == pool->stock.capacity - taken);
    }
  }
  CHECK(refused > 0);
  CHECK(ledger.hits.found > 0);
  CHECK(kv.stock.evicted + window.stock.evicted > 0);
  for (Owner& owner : owners) ledger.retire(*owner, kHere);
  for (auto& pin : pins) ledger.release(*pin, kHere);
  cache.clear();
  for (auto& pool : ledger.pools()) CHECK(pool->stock.usage().free == pool->stock.usage().capacity);
  return ledger.digest();
}

TEST_CASE("in a random walk the books add up, and a unit is available unless held or pinned") {
  for (unsigned seed = 1; seed <= 10; ++seed) CHECK(walk(seed) == walk(seed));
}

}  // namespace
}  // namespace kvpool::tests
