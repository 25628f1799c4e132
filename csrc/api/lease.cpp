#include "api/state.h"
#include "core/ledger/sequence.h"

namespace kvpool {
using namespace detail;

namespace {

using core::Kind;

// What a call takes.
struct Expected {
  const char* what;
  Kind kind, or_kind = kind;
};
constexpr Expected kSequence{"a lease of a KV pool", Kind::kv},
    kState{"a lease of a state pool", Kind::state}, kBackup{"a backup", Kind::backup},
    kOneUnit{"a state or a lease of a slot pool", Kind::slot, Kind::state},
    kTokens{"a state or a lease of a KV pool", Kind::kv, Kind::state};

LeaseState& expect(const Lease& lease, Expected expected) {
  LeaseState& self = state_of(lease, "lease");
  if (self.record->kind != expected.kind && self.record->kind != expected.or_kind) {
    core::bad_argument("expected ", expected.what, ", got one of ",
                       core::quoted(self.record->pool->name));
  }
  return self;
}

template <class Get>
auto read(const Lease& lease, Expected expected, Site site, Get get) {
  LeaseState& self = expect(lease, expected);
  return self.ledger->locked([&] {
    core::require_live(*self.record, "read", pack(site));
    return get(*self.record);
  });
}

Lease fork_of(LeaseState& self, const Owner& owner, std::optional<int64_t> wanted, Site site) {
  return acquire_one(*self.ledger, owner, [&](core::Owner& to) {
    core::Lease& parent = *self.record;
    const core::UnitPool& pool = core::units_of(parent);
    // With no plan, a partial page would count as committed before the caller had copied it.
    if (int64_t tokens = wanted.value_or(parent.committed());
        parent.live() && !pool.blocks && tokens % pool.page_size) {
      core::bad_argument("tokens must be a multiple of the page size, ", pool.page_size, ", got ",
                         tokens, ": only a pool of Blocks can fork inside a page");
    }
    return self.ledger->books.fork(parent, to, wanted, pack(site));
  });
}

}  // namespace

LeaseState::~LeaseState() {
  Lock lock(ledger->mutex);
  record = {};
}

std::vector<core::Lease*> detail::records_of(const std::vector<Lease>& leases,
                                             const LedgerState& ledger) {
  std::vector<core::Lease*> records;
  records.reserve(leases.size());
  for (const Lease& lease : leases) records.push_back(&record_of(lease, "lease", ledger));
  return records;
}

Owner Lease::owner() const {
  Owner owner;
  Access::state(owner) = state_of(*this, "lease").owner;
  return owner;
}

bool Lease::released() const {
  LeaseState& self = state_of(*this, "lease");
  return self.ledger->locked([&] { return self.record->spent(); });
}

void Lease::release(Site site) const {
  LeaseState& self = state_of(*this, "lease");
  self.ledger->locked([&] { self.ledger->books.release(*self.record, pack(site)); });
}

Lease Lease::move_to(const Owner& owner, Site site) const {
  LeaseState& self = state_of(*this, "lease");
  core::Owner& to = record_of(owner, "owner", *self.ledger);
  Lease heir = blank<Lease>(Access::state(owner));
  self.ledger->locked(
      [&] { heir.state_->record = &self.ledger->books.move(*self.record, to, pack(site)); });
  return heir;
}

int32_t Lease::slot(Site site) const {
  return read(*this, kOneUnit, site, [](core::Lease& lease) { return lease.slot(); });
}

int64_t Lease::tokens(Site site) const {
  return read(*this, kTokens, site, [](core::Lease& seq) { return seq.tokens(); });
}

int64_t Lease::committed(Site site) const {
  return read(*this, kTokens, site, [](core::Lease& seq) { return seq.committed(); });
}

std::vector<int32_t> Lease::pages(Site site) const {
  return read(*this, kSequence, site, [](core::Lease& seq) {
    return std::vector(seq.pages().all().begin(), seq.pages().all().end());
  });
}

std::vector<int32_t> Lease::committed_pages(int64_t start, int64_t stop, Site site) const {
  LeaseState& self = state_of(*this, "lease");
  return self.ledger->locked([&] {
    core::Units pages = core::committed_pages(*self.record, start, stop, pack(site));
    return std::vector<int32_t>(pages.begin(), pages.end());
  });
}

void Lease::truncate(int64_t tokens, Site site) const {
  LeaseState& self = state_of(*this, "lease");
  self.ledger->locked([&] { self.ledger->books.truncate(*self.record, tokens, pack(site)); });
}

Lease Lease::fork(const Owner& owner, Site site) const {
  return fork_of(expect(*this, kTokens), owner, std::nullopt, site);
}

Lease Lease::fork(const Owner& owner, int64_t tokens, Site site) const {
  return fork_of(expect(*this, kSequence), owner, tokens, site);
}

Lease Lease::capture(const Owner& owner, Site site) const {
  LeaseState& self = expect(*this, kState);
  return acquire_one(*self.ledger, owner, [&](core::Owner& to) {
    return self.ledger->books.capture(*self.record, to, pack(site));
  });
}

Lease HostStore::save(const Owner& owner, bool keep_shared, Site site) const {
  StoreState& self = state_of(*this, "store");
  return acquire_one(*self.ledger, owner, [&](core::Owner& of) {
    return self.ledger->books.save(*self.record, of, pack(site), keep_shared);
  });
}

int64_t Lease::kept(Site site) const {
  return read(*this, kBackup, site, [](core::Lease& backup) {
    int64_t pages = 0;
    for (auto& part : core::saved_in(backup).parts) pages += std::ssize(part.kept);
    return pages;
  });
}

std::vector<Lease> Lease::restore(Site site) const {
  LeaseState& self = expect(*this, kBackup);
  size_t count = self.ledger->locked([&] {
    core::require_live(*self.record, "restored", pack(site));
    return core::saved_in(*self.record).parts.size();
  });
  return acquire(*self.ledger, owner(), count, [&](core::Owner&, auto& out) {
    return self.ledger->books.restore(*self.record, out, pack(site));
  });
}

}  // namespace kvpool
