// Issuing leases.
#include "core/ledger/ledger.h"

namespace kvpool::core {

Lease& Ledger::Grant::fresh(const Want& want) {
  UnitPool& pool = *want.pool;
  int64_t count = pool.units_for(want.tokens);
  Lease& lease = ledger_.issue(*owner_, pool, count, site_);
  ledger_.record(lease.progress_.tokens = want.tokens);
  ledger_.take(lease, count, site_);
  if (ledger_.watcher && pool.kind == Kind::kv) [[unlikely]]
    ledger_.watcher->grown(lease, site_);
  if (pool.blocks) lease.progress_.grown_in = pool.blocks->step;
  if (pool.kind == Kind::state && want.zero) pool.zero(lease.slot());
  return lease;
}

Lease& Ledger::Grant::with(Pool& pool, std::unique_ptr<Contents> contents) {
  Lease& lease = ledger_.issue(*owner_, pool, 0, site_);
  lease.contents_ = std::move(contents);
  return lease;
}

Lease& Ledger::Grant::resume(UnitPool& pool, Progress progress, int64_t first) {
  Lease& lease = ledger_.issue(*owner_, pool, pool.units_for(progress.tokens), site_);
  lease.progress_ = std::move(progress);
  lease.pages_.skip_to(first);
  return lease;
}

void Ledger::Grant::share(Lease& lease, Units units) {
  units_of(lease).sharing.hold(units);  // if this splits their run, they stay where they are
  lease.pages_.append(units);
  lease.pages_.share_to(lease.pages_.size());
}

void Ledger::Grant::fill(Lease& lease) {
  ledger_.take(lease, units_of(lease).units_for(lease.tokens()) - lease.pages_.size(), site_);
}

void Ledger::Grant::fill_from(Lease& lease, Units sources) {
  fill(lease);
  Memory* memory = units_of(lease).memory;
  for (size_t i = 0; memory && i < sources.size(); ++i)
    memory->copy(lease.pages_.own()[i], sources[i]);
  if (ledger_.watcher) ledger_.watcher->copied(lease, sources.back(), site_);
}

void Ledger::Grant::undo(Ledger& ledger, Owner& owner, Lease* last, Digest before) {
  while (owner.leases.back() != last) {
    Lease& lease = *owner.leases.back();
    if (!lease.contents_)
      units_of(lease).put_back(lease.pages_, {&lease, Fate::live, lease.acquired});
    ledger.spend(lease, Fate::released, Site::unknown);
    --ledger.serial_;
  }
  ledger.digest_ = before;
  for (auto& pool : ledger.pools_) {
    if (pool->kind == Kind::blocks) static_cast<Blocks&>(*pool).planner.withdraw();
  }
}

}  // namespace kvpool::core
