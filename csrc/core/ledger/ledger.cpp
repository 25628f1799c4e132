#include "core/ledger/ledger.h"

namespace kvpool::core {

Ledger::~Ledger() {
  watcher = nullptr;
  while (Pin* pin = pins_.front()) unpin(*pin, Site::unknown);
  while (Owner* owner = open_.front()) retire(*owner, Site::unknown);
  while (Lease* spare = spares_.front()) {
    spares_.remove(*spare);
    delete spare;
  }
}

UnitPool& Ledger::add_pool(const PoolShape& shape, const std::function<void(UnitPool&)>& prepare) {
  UnitPool& pool = add<UnitPool>(shape);
  try {
    if (prepare) prepare(pool);
  } catch (...) {
    pools_.pop_back();
    throw;
  }
  for (int64_t size : {pool.stock.capacity, pool.page_size, pool.window}) digest_.mix(size);
  return pool;
}

Ref<Owner> Ledger::open(Name name, Site site) {
  Digest hash;
  hash.mix(name.text);
  hash.mix(name.is_number);
  for (auto [other, end] = by_name_.equal_range(hash.value()); other != end; ++other) {
    if (other->second->name != name) continue;
    bad_argument("an owner with the id ", name.shown(), " is still open",
                 other->second->orphaned() ? ": it is an orphan, which OrphanError.reclaim() ends"
                                           : ": retire or close it first");
  }
  Ref<Owner> owner = new Owner;
  owner->ledger = this;
  owner->name = std::move(name);
  owner->name_hash = hash.value();
  owner->created = site;
  by_name_.emplace(owner->name_hash, owner.get());
  open_.push_back(*owner);
  ++owner->refs;
  if (watcher) watcher->note("opened", owner.get(), nullptr, 0, site);
  return owner;
}

bool Ledger::retire(Owner& owner, Site site) {
  if (owner.ended()) return false;
  while (Lease* lease = owner.leases.back()) spend(*lease, Fate::retired, site);
  end(owner, Ending::retired, site);
  return true;
}

void Ledger::close(Owner& owner, Site site) {
  if (owner.ended()) return;
  if (owner.lease_count) {
    lose(owner, Loss::closed, site);
    throw orphaned(*this, {{&owner}, {}});
  }
  end(owner, Ending::closed, site);
}

bool Ledger::leaks_a_shadow(Owner& owner, Site site) {
  bool leaks = false;
  for (const Lease& lease : owner.leases) leaks |= lease.kind == Kind::shadow;
  if (!leaks) return false;
  for (Lease* lease = owner.leases.back(); lease;) {
    Lease& each = *std::exchange(lease, lease->prev);
    if (each.kind != Kind::shadow) spend(each, Fate::released, site);
  }
  lose(owner, Loss::closed, site);
  return true;
}

void Ledger::end(Owner& owner, Ending ending, Site site) {
  owner.ending = ending;
  owner.ended_at = site;
  roll_.forget();
  if (watcher) watcher->note("ended", &owner, nullptr, 0, site);
  auto entry = by_name_.equal_range(owner.name_hash).first;
  while (entry->second != &owner) ++entry;
  by_name_.erase(entry);
  open_.remove(owner);
  Ref<Owner>::unref(owner);
}

void named_twice(const Lease& lease) {
  bad_argument("a batch may name a lease only once, but the ", describe(lease), " came twice");
}

}  // namespace kvpool::core
