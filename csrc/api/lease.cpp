#include "api/state.h"
#include "core/ledger/sequence.h"

namespace kvpool {
using namespace detail;

namespace {

template <class Get>
auto read(const Lease& lease, core::Kind kind, Site site, Get get) {
  LeaseState& self = state_of(lease, "lease");
  require_kind(*self.record, kind);
  return self.ledger->locked([&] {
    core::require_live(*self.record, "read", pack(site));
    return get(*self.record);
  });
}

}  // namespace

LeaseState::~LeaseState() {
  Lock lock(ledger->mutex);
  record = {};
}

std::vector<core::Lease*> detail::sequences(const std::vector<Lease>& seqs,
                                            const LedgerState& ledger) {
  std::vector<core::Lease*> records;
  records.reserve(seqs.size());
  for (const Lease& seq : seqs) records.push_back(&record_of(seq, "lease", ledger));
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
  return read(*this, core::Kind::slot, site, [](core::Lease& lease) { return lease.slot(); });
}

int64_t Lease::tokens(Site site) const {
  return read(*this, core::Kind::kv, site, [](core::Lease& seq) { return seq.tokens(); });
}

int64_t Lease::committed(Site site) const {
  return read(*this, core::Kind::kv, site, [](core::Lease& seq) { return seq.committed(); });
}

std::vector<int32_t> Lease::pages(Site site) const {
  return read(*this, core::Kind::kv, site, [](core::Lease& seq) {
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

Lease Lease::fork(const Owner& owner, int64_t tokens, Site site) const {
  LeaseState& self = state_of(*this, "lease");
  // A partial page would count as committed before the caller had copied its bytes.
  if (int64_t page_size = core::units_of(*self.record).page_size; tokens % page_size) {
    core::bad_argument("tokens must be a multiple of the page size, ", page_size, ", got ", tokens);
  }
  return acquire(*self.ledger, owner, 1, [&](core::Owner& to, auto& out) {
    return bool(out.emplace_back(self.ledger->books.fork(*self.record, to, tokens, pack(site))));
  })[0];
}

}  // namespace kvpool
