// The life of a lease: issued, moved, spent, recycled.
#include "core/ledger/ledger.h"

namespace kvpool::core {
namespace {

constexpr int kMostSpares = 64;
constexpr const char* kFateNames[] = {"",      "",      "released", "retired",
                                      "moved", "saved", "restored", "cached"};

[[noreturn, gnu::cold, gnu::noinline]] void acquired_after_end(Owner& owner, const Pool& pool,
                                                               int64_t amount, Site site) {
  used_after_end(owner, text("acquire ", pool.describe(amount)), site);
}

}  // namespace

Lease* Ledger::alloc(Owner& owner, const Want& want, Site site) {
  report_dropped();
  require_awake(want.pool->kind);
  require_count("tokens", want.tokens);
  int64_t count = want.pool->units_for(want.tokens);
  require_open(owner, *want.pool, count, site);
  if (!admission.admit(*want.pool, count)) return nullptr;
  Grant grant(*this, owner, site);
  Lease& lease = grant.fresh(want);
  grant.keep();
  return &lease;
}

bool Ledger::alloc(Owner& owner, std::span<const Want> wants, std::vector<Ref<Lease>>& out,
                   Site site) {
  report_dropped();
  require_mine(owner.ledger, "owner");
  if (wants.empty() && owner.ended()) used_after_end(owner, "acquire", site);
  admission.begin();
  for (auto [pool, tokens, zero] : wants) {
    if (tokens && pool->kind != Kind::kv) {
      bad_argument("a want of ", quoted(pool->name), " is one slot and takes no count, got ",
                   tokens);
    }
    require_awake(pool->kind);
    require_count("tokens", tokens);
    require_open(owner, *pool, pool->units_for(tokens), site);
    admission.want(*pool, pool->units_for(tokens));
  }
  out.reserve(wants.size());
  if (!admission.admit()) return false;
  Grant grant(*this, owner, site);
  for (const Want& want : wants) out.push_back(&grant.fresh(want));
  grant.keep();
  return true;
}

void Ledger::release(Lease& lease, Site site) {
  if (lease.spent()) [[unlikely]] {
    released_twice(lease, site);
  }
  spend(lease, Fate::released, site);
}

Lease& Ledger::move(Lease& lease, Owner& to, Site site) {
  require_live(lease, "moved", site);
  if (lease.kind == Kind::shadow) bad_argument("a shadow pool's units move by its transfer()");
  if (lease.kind == Kind::state || (lease.kind == Kind::kv && units_of(lease).window))
    require_unfilled(lease, "moved", site);
  int64_t amount = lease.amount();
  require_open(to, *lease.pool, amount, site);
  Lease& heir = issue(to, *lease.pool, 0, site);
  std::swap(heir.pages_, lease.pages_);
  heir.progress_ = lease.progress_;
  heir.ids = lease.ids;
  heir.promised_in_ = lease.promised_in_;
  heir.contents_ = std::move(lease.contents_);
  heir.holds_ = std::exchange(lease.holds_, nullptr);
  for (Hold* hold = heir.holds_; hold; hold = hold->older) {
    hold->lease = &heir;
    hold->pin->owners.push_back(&to);
    ++to.pins;
  }
  note("took over", heir, amount, site);
  Ref<Lease> keep = &lease;
  spend(lease, Fate::moved, site);
  lease.had_ = amount;
  return heir;
}

void Ledger::spoil(Lease& lease, std::string reason, Site site) {
  if (!lease.live()) return;
  lease.spoiled_by_ = std::make_unique<std::string>(std::move(reason));
  lease.fate_ = Fate::spoiled;
  plain_.forget();
  lease.met_fate_ = site;
  note("spoiled", lease, lease.amount(), site);
}

void Ledger::require_open(Owner& owner, const Pool& pool, int64_t amount, Site site) const {
  require_mine(owner.ledger, "owner");
  require_mine(pool.ledger, "pool");
  if (owner.ended()) [[unlikely]] {
    acquired_after_end(owner, pool, amount, site);
  }
}

// They are free, and the lease has room for them.
void Ledger::take(Lease& lease, int64_t count, Site site) {
  if (count == 0) return;
  units_of(lease).take(lease.pages_, count);
  record(lease.pages_.back());
  if (watcher) [[unlikely]] {
    watcher->taken(lease, count, site);
    note("acquired", lease, count, site);
  }
}

// An empty lease with room for `room` units.
Lease& Ledger::issue(Owner& owner, Pool& pool, int64_t room, Site site) {
  if (spares_.empty()) [[unlikely]] {
    spares_.push_back(*new Lease);
    ++spare_count_;
  }
  Lease& lease = *spares_.back();
  lease.pages_.reserve_about(room);
  spares_.remove(lease);
  --spare_count_;
  lease.refs = 1;  // the books' own, until it is spent
  lease.pool = &pool;
  lease.kind = pool.kind;
  lease.owner = &owner;
  lease.serial = ++serial_;
  lease.fate_ = Fate::live;
  lease.progress_ = {.origin = {epoch_, nullptr}};
  lease.acquired = site;
  lease.promised_in_ = 0;
  lease.since = now(watcher ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE);  // the ring's is exact
  owner.leases.push_back(lease);
  holding_ += owner.lease_count++ == 0;
  roll_.forget();
  record(owner.name_hash + pool.index);
  return lease;
}

void Ledger::spend(Lease& lease, Fate fate, Site site) {
  lease.had_ = lease.amount();
  lease.fate_ = fate;
  plain_.forget();
  lease.met_fate_ = site;
  if (lease.had_) note(kFateNames[int(fate)], lease, lease.had_, site);
  if (lease.contents_) [[unlikely]] {
    give_up_contents(lease, site);
  } else if (lease.had_) {
    UnitPool& pool = units_of(lease);
    if (is_promised(lease) && !lease.holds_ && pool.blocks->on_broken_promise) [[unlikely]] {
      pool.blocks->on_broken_promise(lease);
    }
    if (lease.pages_.shared() && pool.on_let_go) pool.on_let_go(lease);
    give_up(lease, lease.pages_.first(), lease.pages_.size(), site);
    if (lease.pages_.shared() && pool.blocks) pool.blocks->resume_copies();
  }
  lease.pages_.clear();
  lease.ids.clear();

  Owner& owner = *lease.owner;
  owner.leases.remove(lease);
  if (--owner.lease_count == 0) {
    --holding_;
    if (owner.orphaned()) [[unlikely]] {
      find(owner);
    }
  }
  record(~lease.serial);
  Ref<Lease>::unref(lease);
}

void Ledger::give_up(Lease& lease, int64_t from, int64_t to, Site site) {
  if (lease.holds_) return give_up_pinned(lease, from, to, site);
  units_of(lease).drop(lease.pages_, from, to, {&lease, lease.fate_, site});
}

void dispose(Lease* lease) {
  Ledger& ledger = *lease->pool->ledger;
  if (ledger.spare_count_ == kMostSpares) return delete lease;
  lease->owner = nullptr;
  ledger.spares_.push_back(*lease);
  ++ledger.spare_count_;
}

}  // namespace kvpool::core
