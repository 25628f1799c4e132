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

}  // namespace

Lease* Ledger::save(Store& store, Owner& owner, Site site, bool keep_shared) {
  report_dropped();
  require_awake();
  auto kept_of = [&](const Lease& lease) { return keep_shared ? held_by_others(lease) : Units(); };
  std::vector<Lease*> leases;
  int64_t bytes = 0;
  for (Lease& lease : owner.leases) {
    if (lease.kind != Kind::kv && lease.kind != Kind::state) continue;
    leases.push_back(&lease);
    bytes =
        std::min(bytes + (lease.amount() - std::ssize(kept_of(lease))) * units_of(lease).unit_bytes,
                 int64_t{1} << 62);
  }
  require_open(owner, store, bytes, site);
  for (Lease* lease : leases) {
    require_live(*lease, "saved", site);
    require_at_rest(*lease, "saved", site);
    units_of(*lease).require_copies("a backup");
  }
  if (!admission.admit(store, bytes)) return nullptr;

  Grant grant(*this, owner, site);
  Lease& backup = grant.with(store, std::make_unique<Saved>());
  auto& saved = static_cast<Saved&>(*backup.contents_);
  saved.amount = bytes;
  saved.store = &store;
  saved.parts.reserve(leases.size());
  for (Lease* lease : leases) {
    UnitPool& pool = units_of(*lease);
    const PageList& pages = lease->pages_;
    Units kept = kept_of(*lease), moved = pages.held().subspan(kept.size());
    saved.parts.push_back({&pool,
                           lease->progress_,
                           lease->ids,
                           pages.first(),
                           std::ssize(moved),
                           store.take(std::ssize(moved) * pool.unit_bytes),
                           {kept.begin(), kept.end()}});
    pool.sharing.hold(kept);
    if (!kept.empty()) record(kept.size());
    if (pool.memory) pool.memory->save(moved, store, saved.parts.back().extents);
  }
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
  saved.store->bytes_out += saved.amount;
  if (watcher) watcher->restored(saved, out, site);
  spend(backup, Fate::restored, site);
  return true;
}

}  // namespace kvpool::core
