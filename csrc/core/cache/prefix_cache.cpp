// The cache's pools, and the salts and epochs under which it takes leases.
#include "core/cache/prefix_cache.h"

#include <numeric>

namespace kvpool::core {
namespace {

void require_cacheable(const std::vector<UnitPool*>& pools, const CacheOptions& options) {
  for (const UnitPool* pool : pools) {
    pools[0]->ledger->require_mine(pool->ledger, "pool");
    if (pool->blocks && pool->stock.evictor) {
      bad_argument("the pools of one Blocks can be in one prefix cache, and ",
                   quoted(pool->blocks->name), " already has one");
    }
    if (pool->stock.evictor || std::ranges::count(pools, pool) > 1) {
      bad_argument("a pool can be in one prefix cache, once, and ", quoted(pool->name),
                   " already is");
    }
    if (pool->kind == Kind::slot) bad_argument("a slot pool has nothing to cache");
    if (!pool->blocks && (options.page_size || options.lend_checkpoints || options.replace_idle)) {
      bad_argument("page_size, lend_checkpoints and replace_idle are for pools of Blocks, and ",
                   quoted(pool->name), " is none");
    }
  }
}

int64_t common_page_size(const std::vector<UnitPool*>& pools, int64_t given) {
  std::vector<const UnitPool*> paged;
  int64_t size = 1;
  for (const UnitPool* pool : pools) {
    if (pool->kind != Kind::kv) continue;
    for (const UnitPool* other : paged) {
      if (other->page_size == pool->page_size || &other->stock == &pool->stock) continue;
      bad_argument("the pools must have one page size, got ", other->page_size, " in ",
                   quoted(other->name), " and ", pool->page_size, " in ", quoted(pool->name));
    }
    paged.push_back(pool);
    size = within("the pools' common page size", std::lcm(size, pool->page_size), 1, kMaxUnits);
  }
  if (paged.empty() && !given) bad_argument("a prefix cache needs at least one KV pool, got none");
  if (given < 0 || given % size)
    bad_argument("page_size must be a multiple of every pool's, ", size, ", got ", given);
  size = std::max(size, given);
  for (const UnitPool* pool : pools) {
    if (pool->chunked && pool->window % size) {
      bad_argument("the chunks of ", quoted(pool->name), " must be whole pages of ", size,
                   " tokens, got ", pool->window);
    }
  }
  return size;
}

}  // namespace

PrefixCache::PrefixCache(const std::vector<UnitPool*>& pools, const CacheOptions& options)
    : lends_checkpoints_(options.lend_checkpoints),
      replaces_idle_(options.replace_idle),
      device_(pools,
              (require_cacheable(pools, options), common_page_size(pools, options.page_size))),
      ledger_(*pools[0]->ledger) {
  if (options.host) {
    host_ = std::make_unique<HostTier>(device_, *options.host);
    copies_ = std::make_unique<HostCopies>(device_, *host_);
  }
  if (options.eviction == Eviction::adaptive) {
    device_.begin_learning();
    if (host_) host_->begin_learning();
  }
  if (options.events) events_ = std::make_unique<CacheEvents>();
  device_.events = events_.get();
  if (host_) host_->events = events_.get();
}

std::vector<CacheEvent> PrefixCache::take_events() {
  if (!events_) bad_argument("this cache keeps no events: make it with events=True");
  return events_->take([this] {
    device_.announce();
    if (host_) host_->announce();
  });
}

const std::string& PrefixCache::salt_of(std::span<Lease* const> leases,
                                        const std::string& given) const {
  const std::string* salt = given.empty() ? nullptr : &given;
  for (const Lease* lease : leases) {
    const std::string* own = lease ? lease->progress().origin.known_salt() : nullptr;
    if (own && salt && *salt != *own) {
      bad_argument("the ", describe(*lease),
                   " came from a match or an insert under another salt than ",
                   salt == &given ? "the one given" : "the other leases",
                   ", and can be cached only under their own");
    }
    if (!salt) salt = own;
  }
  return salt ? *salt : given;
}

const Ref<Salt>& PrefixCache::shared_salt(const std::string& salt) {
  if (latest_salt_->bytes != salt) latest_salt_ = new Salt{.bytes = salt};
  return latest_salt_;
}

void PrefixCache::clear() {
  device_.clear();
  if (host_) host_->clear();
  ledger_.begin_epoch();
  for (auto& column : device_.columns) column.pool->epochs = {ledger_.epoch()};
}

void PrefixCache::forget(const std::string& salt) {
  if (device_.columns[0].pool->epochs.forgotten.size() >= prune_at_) prune_forgotten();
  for (auto& column : device_.columns) column.pool->epochs.forgotten[salt] = ledger_.epoch() + 1;
  ledger_.begin_epoch();
  TokenNode* root = device_.root(salt).node;
  ledger_.record(root ? root->serial : 0);
  device_.forget(salt);
  if (host_) host_->forget(salt);
}

// A salt need be remembered only while a lease is left that began before it was forgotten.
void PrefixCache::prune_forgotten() {
  int64_t oldest = ledger_.epoch();
  size_t leases = 0;
  for (const Owner& owner : ledger_.owners()) {
    for (const Lease& lease : owner.leases) {
      ++leases;
      if (std::ranges::count(device_.columns, lease.pool, &DeviceTier::Column::pool))
        oldest = std::min(oldest, lease.progress().origin.epoch);
      if (lease.kind != Kind::backup) continue;
      for (const Saved::Part& part : saved_in(lease).parts)
        oldest = std::min(oldest, part.progress.origin.epoch);
    }
  }
  for (auto& column : device_.columns) {
    std::erase_if(column.pool->epochs.forgotten,
                  [&](const auto& entry) { return entry.second <= oldest; });
  }
  prune_at_ = 2 * device_.columns[0].pool->epochs.forgotten.size() + leases + 64;
}

}  // namespace kvpool::core
