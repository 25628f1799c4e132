#include "api/state.h"

namespace kvpool {
using namespace detail;

// Each public enum lists the core's values in the core's order.
static_assert(int(Windows::last) == int(core::Windows::last) &&
              int(Windows::none) == int(core::Windows::none));
static_assert(int(CacheEvent::Kind::removed) == int(core::CacheEvent::Kind::removed) &&
              int(CacheEvent::Kind::cleared) == int(core::CacheEvent::Kind::cleared));
static_assert(int(Eviction::lru) == int(core::Eviction::lru));
static_assert(int(CacheEvent::Tier::host) == int(core::Tier::host));

CacheState::~CacheState() {
  Lock lock(ledger->mutex);
  cache.reset();
}

PrefixCache::PrefixCache(const std::vector<Pool>& pools, const CacheOptions& options) {
  if (pools.empty()) core::bad_argument("a prefix cache needs at least one KV pool, got none");
  state_ = std::make_shared<CacheState>(state_of(pools[0], "pool").ledger);
  std::vector<core::UnitPool*> records;
  for (const Pool& pool : pools) records.push_back(&record_of(pool, "pool", *state_->ledger));
  core::CacheOptions wanted{
      .host = options.host ? &record_of(*options.host, "store", *state_->ledger) : nullptr,
      .events = options.events,
      .page_size = core::within("page_size", options.page_size, 0, core::kMaxUnits),
      .lend_checkpoints = options.lend_checkpoints,
      .replace_idle = options.replace_idle,
      .eviction = core::Eviction(options.eviction)};
  state_->ledger->locked([&] { state_->cache.emplace(records, wanted); });
}

std::vector<Lease> PrefixCache::match(const Owner& owner, std::span<const int64_t> token_ids,
                                      const std::string& salt, Site site) const {
  return match_up_to(owner, token_ids, core::kMaxCount, salt, site);
}

std::vector<Lease> PrefixCache::match_up_to(const Owner& owner, std::span<const int64_t> token_ids,
                                            int64_t limit, const std::string& salt,
                                            Site site) const {
  CacheState& self = state_of(*this, "cache");
  return acquire(*self.ledger, owner, self.cache->columns().size(),
                 [&](core::Owner& to, auto& out) {
                   return self.cache->match(to, token_ids, salt, limit, out, pack(site));
                 });
}

Probe PrefixCache::probe(std::span<const int64_t> token_ids, const std::string& salt,
                         std::optional<int64_t> limit) const {
  CacheState& self = state_of(*this, "cache");
  core::Probe found = self.ledger->locked(
      [&] { return self.cache->probe(token_ids, salt, limit.value_or(core::kMaxCount)); });
  return {found.tokens, found.on_host, std::move(found.needs), found.known};
}

int64_t PrefixCache::peek(std::span<const int64_t> token_ids, const std::string& salt) const {
  return probe(token_ids, salt).tokens;
}

void PrefixCache::insert(const std::vector<Lease>& seqs, std::span<const int64_t> token_ids,
                         const std::string& salt, Site site) const {
  insert({.seqs = seqs, .token_ids = token_ids, .salt = salt}, site);
}

void PrefixCache::insert(const Insertion& insertion, Site site) const {
  CacheState& self = state_of(*this, "cache");
  auto seqs = records_of(insertion.seqs, *self.ledger);
  auto states = records_of(insertion.checkpoint, *self.ledger);
  for (const core::Lease* state : states) {
    if (state->kind != core::Kind::state)
      core::bad_argument("a checkpoint must be a state, got a lease of ",
                         core::quoted(state->pool->name));
  }
  core::require_count("start", insertion.start);
  self.ledger->locked([&] {
    self.cache->insert({seqs,
                        {insertion.token_ids, insertion.start},
                        states,
                        insertion.salt,
                        core::Windows(insertion.windows),
                        insertion.before_pass},
                       pack(site));
  });
}

std::vector<CacheEvent> PrefixCache::take_events() const {
  CacheState& self = state_of(*this, "cache");
  return self.ledger->locked([&] {
    std::vector<core::CacheEvent> events = self.cache->take_events();
    std::vector<CacheEvent> out;
    try {
      out.reserve(events.size());
    } catch (const std::bad_alloc&) {
      self.cache->put_back(std::move(events));
      throw;
    }
    for (core::CacheEvent& event : events) {
      out.push_back({CacheEvent::Kind(event.kind), CacheEvent::Tier(event.tier),
                     std::move(event.hashes), event.parent, std::move(event.token_ids),
                     std::move(event.salt)});
    }
    return out;
  });
}

void PrefixCache::forget(const std::string& salt) const {
  CacheState& self = state_of(*this, "cache");
  self.ledger->locked([&] { self.cache->forget(salt); });
}

void PrefixCache::clear() const {
  CacheState& self = state_of(*this, "cache");
  self.ledger->locked([&] { self.cache->clear(); });
}

}  // namespace kvpool
