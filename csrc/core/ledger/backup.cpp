// Retraction: an owner's KV and state go to a store, and come back on other units.
#include "core/ledger/ledger.h"
#include "core/pools/store.h"

namespace kvpool::core {
namespace {

// Its first pages, for as long as another lease holds them too.
Units held_by_others(const Lease& lease) {
  const PageList& pages = lease.pages();
  int64_t at = pages.first();
  while (lease.kind == Kind::kv && at < pages.shared()) {
    const Run& run = units_of(lease).sharing.run_at(pages[at]);
    if (run.holders < 2) break;
    at = run.end();
  }
  return pages.range(pages.first(), at);
}

// What a backup does with one lease's units.
struct Fare {
  Lease* lease;
  Units kept;                       // they stay on the device
  std::vector<Lender::Copy> found;  // the host tier has them

  int64_t first_moved() const { return lease->pages().first() + std::ssize(kept); }
  int64_t bytes_to_copy() const {
    int64_t units = lease->pages().size() - first_moved();
    for (const Lender::Copy& copy : found) units -= copy.to - copy.from;
    return units * units_of(*lease).unit_bytes;
  }
};

// The part has the extents that it was lent, and gets its own between them.
void copy_the_rest(const Fare& fare, Store& store, Saved::Part& part) {
  UnitPool& pool = *part.pool;
  size_t place = 0;
  auto copy = [&](int64_t from, int64_t to) {
    if (from == to) return;
    std::vector<Extent> extents = store.take((to - from) * pool.unit_bytes);
    part.extents.insert(part.extents.begin() + place, extents.begin(), extents.end());
    place += extents.size();
    if (pool.memory) pool.memory->save(fare.lease->pages().range(from, to), store, extents);
  };
  int64_t at = fare.first_moved();
  for (const Lender::Copy& found : fare.found) {
    copy(std::exchange(at, found.to), found.from);
    place += found.extents.size();
    if (pool.memory && found.ticket) pool.memory->await(found.ticket, &store);
  }
  copy(at, fare.lease->pages().size());
}

}  // namespace

Lease* Ledger::save(Store& store, Owner& owner, Site site, bool keep_shared) {
  report_dropped();
  require_awake();
  require_mine(owner.ledger, "owner");
  std::vector<Lease*> leases;
  std::vector<Fare> fares;
  int64_t bytes = 0, borrowed = 0;
  for (Lease& lease : owner.leases) {
    if (lease.kind != Kind::kv && lease.kind != Kind::state) continue;
    units_of(lease).require_fits(store);
    leases.push_back(&lease);
    Fare& fare = fares.emplace_back(&lease, keep_shared ? held_by_others(lease) : Units());
    if (store.lender && lease.kind == Kind::kv)
      fare.found = store.lender->copies_of(lease, fare.first_moved());
    for (const Lender::Copy& copy : fare.found) borrowed += store.not_lent(copy.extents);
    bytes = std::min(bytes + fare.bytes_to_copy(), int64_t{1} << 62);
  }
  require_open(owner, store, bytes, site);
  for (Lease* lease : leases) {
    require_live(*lease, "saved", site);
    require_at_rest(*lease, "saved", site);
    require_computed(*lease, "a backup");
  }
  admission.begin();
  admission.want(store, bytes + borrowed);
  if (!admission.fits()) return nullptr;

  Grant grant(*this, owner, site);
  Lease& backup = grant.with(store, std::make_unique<Saved>());
  auto& saved = static_cast<Saved&>(*backup.contents_);
  saved.amount = bytes;
  saved.store = &store;
  saved.parts.reserve(leases.size());
  for (const auto& [lease, kept, found] : fares) {
    std::vector<Extent> lent;
    for (const Lender::Copy& copy : found)
      lent.insert(lent.end(), copy.extents.begin(), copy.extents.end());
    saved.parts.push_back({&units_of(*lease),
                           lease->progress_,
                           lease->ids,
                           lease->pages_.first(),
                           lease->amount() - std::ssize(kept),
                           std::move(lent),
                           {kept.begin(), kept.end()}});
    store.lend(saved.parts.back().extents);
    units_of(*lease).sharing.hold(kept);
    if (!kept.empty()) record(kept.size());
  }
  admission.admit(store, bytes);
  for (size_t i = 0; i < fares.size(); ++i) copy_the_rest(fares[i], store, saved.parts[i]);
  grant.keep();
  ++store.saves;
  store.bytes_in += bytes;
  if (watcher) watcher->saved(backup, leases);
  note("acquired", backup, bytes, site);
  // The copies may still be queued, but so is whatever uses these units next.
  for (size_t i = leases.size(); i--;) spend(*leases[i], Fate::saved, site);
  return &backup;
}

bool Ledger::restore(Lease& backup, std::vector<Ref<Lease>>& out, Site site) {
  report_dropped();
  require_awake();
  require_live(backup, "restored", site);
  const Saved& saved = saved_in(backup);
  admission.begin();
  for (const Saved::Part& part : saved.parts) {
    admission.want(*part.pool, part.units);
    admission.of(*part.pool).kept += std::ssize(part.kept);
  }
  out.reserve(saved.parts.size());
  if (!admission.admit()) return false;

  Grant grant(*this, *backup.owner, site);
  for (const auto& [pool, progress, ids, first, units, extents, kept] : saved.parts) {
    Lease& lease = grant.resume(*pool, progress, first);
    lease.ids = ids;
    grant.share(lease, kept);
    grant.fill(lease);
    if (pool->memory) pool->memory->load(lease.pages_.own(), *saved.store, extents);
    out.push_back(&lease);
  }
  grant.keep();
  for (const Saved::Part& part : saved.parts)
    saved.store->bytes_out += part.units * part.pool->unit_bytes;
  if (watcher) watcher->restored(saved, out, site);
  spend(backup, Fate::restored, site);
  return true;
}

}  // namespace kvpool::core
