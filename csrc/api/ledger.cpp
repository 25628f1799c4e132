// The ledger and its pools.
#include "api/state.h"
#include "core/ledger/holders.h"

namespace kvpool {
using namespace detail;

namespace {

core::Counts one_each(const std::vector<int64_t>& n, const std::vector<Lease>& seqs) {
  if (n.size() != seqs.size()) {
    core::bad_argument("n must have one count for each of the ", seqs.size(), " sequences, got ",
                       n.size());
  }
  return {0, n.data()};
}

void extend_by(LedgerState& self, const std::vector<Lease>& seqs, core::Counts n, Site site) {
  auto records = records_of(seqs, self);
  self.acquiring([&] { return self.books.extend(records, n, pack(site)); });
}

void commit_by(LedgerState& self, const std::vector<Lease>& seqs, core::Counts n, Site site) {
  auto records = records_of(seqs, self);
  self.locked([&] { self.books.commit(records, n, pack(site)); });
}

Pin pin_items(LedgerState& self, std::span<const core::Pinnable> items, std::string label,
              double timeout, Site site) {
  Pin pin = blank<Pin>(self.shared_from_this());
  self.locked([&] {
    Access::state(pin)->record = self.books.pin(items, std::move(label), timeout, pack(site));
  });
  return pin;
}

void check_step(LedgerState& self, std::optional<std::span<core::Owner* const>> live, int64_t grace,
                Site site) {
  std::vector<std::string> warnings;
  std::exception_ptr error;
  try {
    self.locked([&] {
      core::Findings findings = self.books.check(live, grace, pack(site));
      for (auto& pin : findings.stalled) {
        warnings.push_back(stalled(*pin));
        pin->warned = true;
      }
      if (!findings.violations.empty()) self.raise(findings.violations[0]);
    });
  } catch (const OwnershipError&) {
    error = std::current_exception();  // a pin is reported only once, so its warning comes first
  }
  for (const std::string& warning : warnings) self.warn(warning);
  if (error) std::rethrow_exception(error);
}

}  // namespace

Ledger::Ledger(std::function<void(const std::string&)> log)
    : state_(std::make_shared<LedgerState>()) {
  state_->log = std::move(log);
}

Owner Ledger::owner(std::string id, Site site) const {
  LedgerState& self = state_of(*this, "ledger");
  Owner owner = blank<Owner>(state_);
  OwnerState& made = *Access::state(owner);
  self.locked([&] {
    made.record = self.books.open({std::move(id)}, pack(site));
    made.record->handle = &made;
  });
  return owner;
}

std::vector<Lease> Ledger::alloc(const Owner& owner, const std::vector<Want>& wants,
                                 Site site) const {
  LedgerState& self = state_of(*this, "ledger");
  std::vector<core::Want> asked;
  asked.reserve(wants.size());
  for (const Want& want : wants)
    asked.push_back({&record_of(want.pool, "pool", self), want.tokens, want.zero});
  return acquire(self, owner, asked.size(), [&](core::Owner& to, auto& out) {
    return self.books.alloc(to, asked, out, pack(site));
  });
}

void Ledger::extend(const std::vector<Lease>& seqs, int64_t n, Site site) const {
  extend_by(state_of(*this, "ledger"), seqs, {n}, site);
}

void Ledger::extend(const std::vector<Lease>& seqs, const std::vector<int64_t>& n,
                    Site site) const {
  extend_by(state_of(*this, "ledger"), seqs, one_each(n, seqs), site);
}

void Ledger::commit(const std::vector<Lease>& seqs, int64_t n, Site site) const {
  commit_by(state_of(*this, "ledger"), seqs, {n}, site);
}

void Ledger::commit(const std::vector<Lease>& seqs, const std::vector<int64_t>& n,
                    Site site) const {
  commit_by(state_of(*this, "ledger"), seqs, one_each(n, seqs), site);
}

Pin Ledger::pin(const std::vector<Owner>& owners, std::string label, double timeout,
                Site site) const {
  LedgerState& self = state_of(*this, "ledger");
  std::vector<core::Pinnable> items;
  items.reserve(owners.size());
  for (const Owner& owner : owners) items.push_back({&record_of(owner, "owner", self), nullptr});
  return pin_items(self, items, std::move(label), timeout, site);
}

Pin Ledger::pin(const std::vector<Lease>& leases, std::string label, double timeout,
                Site site) const {
  LedgerState& self = state_of(*this, "ledger");
  std::vector<core::Pinnable> items;
  items.reserve(leases.size());
  for (const Lease& lease : leases) {
    core::Lease& record = record_of(lease, "lease", self);
    items.push_back({record.owner.get(), &record});
  }
  return pin_items(self, items, std::move(label), timeout, site);
}

void Ledger::check() const { check_step(state_of(*this, "ledger"), std::nullopt, 1, {}); }

void Ledger::check(const std::vector<Owner>& live, int64_t grace, Site site) const {
  LedgerState& self = state_of(*this, "ledger");
  std::vector<core::Owner*> records;
  records.reserve(live.size());
  for (const Owner& owner : live) records.push_back(&record_of(owner, "owner", self));
  check_step(self, records, grace, site);
}

std::vector<Holder> Ledger::holders() const {
  LedgerState& self = state_of(*this, "ledger");
  std::vector<core::Holder> found = self.locked([&] { return core::holders(self.books); });
  int64_t now = core::now();
  std::vector<Holder> out;
  for (const core::Holder& holder : found) {
    Holder& shown = out.emplace_back(Holder{holder.is_pin,
                                            holder.name.text,
                                            {},
                                            double(now - holder.since) / 1e9,
                                            unpack(holder.site),
                                            holder.orphaned,
                                            {}});
    for (const core::Name& owner : holder.owners) shown.owners.push_back(owner.text);
    for (auto [pool, amount, site] : holder.holdings)
      shown.holdings.push_back({pool->name, amount, unpack(site)});
  }
  return out;
}

void Ledger::audit() const {
  LedgerState& self = state_of(*this, "ledger");
  self.locked([&] { self.books.audit(); });
}

uint64_t Ledger::digest() const {
  LedgerState& self = state_of(*this, "ledger");
  return self.locked([&] { return self.books.digest() >> 1; });  // 63 bits, as Python's
}

void Ledger::sleep(bool keep_host_cache, Site site) const {
  LedgerState& self = state_of(*this, "ledger");
  self.locked([&] { self.books.sleep(keep_host_cache, pack(site)); });
}

void Ledger::wake() const {
  LedgerState& self = state_of(*this, "ledger");
  self.locked([&] { self.books.wake(); });
}

}  // namespace kvpool
