// From the books' violations and shortages to the public errors.
#include <cstdio>

#include "api/state.h"

namespace kvpool::detail {
namespace {

// Compilers give a whole signature: `void Scheduler::admit(Request&)`.
std::string_view bare(std::string_view function) {
  std::string_view name = function.substr(0, function.find('('));
  name.remove_prefix(name.rfind(' ') + 1);
  return name.empty() ? function : name;
}

struct Narrator final : core::Narrator {
  std::string site(core::Site packed) const override {
    if (packed == core::Site::unknown) return "in a destructor";
    Site site = unpack(packed);
    std::string_view file = site.file_name(), function = bare(site.function_name());
    return core::text(file.substr(file.rfind('/') + 1), ":", site.line(),
                      function.empty() ? "" : " in ", function);
  }
  std::string reason(const core::Owner& retired) const override {
    auto* owner = static_cast<const OwnerState*>(retired.handle);
    return owner ? core::quoted(owner->reason) : "...";
  }
};

template <class Error>
[[noreturn]] void raise_as(OwnershipError::Kind kind, const core::Violation& violation,
                           LedgerState& ledger) {
  auto error = Access::error<Error>(story(violation));
  error.kind = kind;
  if (violation.owner) error.owner = violation.owner->name.text;
  if (violation.fault == core::Fault::orphan) {
    auto& state = Access::state<OwnershipError>(error);
    state = std::make_shared<OrphansState>(ledger.shared_from_this());
    state->orphans = violation.orphans;
  }
  throw error;
}

}  // namespace

std::string story(const core::Violation& violation) { return violation.message(Narrator()); }

std::string stalled(const core::Pin& pin) {
  return core::text("pin ", core::quoted(pin.label), " has been in flight for ",
                    (core::now() - pin.since) / 1'000'000, " ms, past its timeout\n  pinned  ",
                    Narrator().site(pin.pinned));
}

void LedgerState::raise(const core::Violation& violation) {
  using Kind = OwnershipError::Kind;
  switch (violation.fault) {
    case core::Fault::double_release:
      raise_as<DoubleReleaseError>(Kind::double_release, violation, *this);
    case core::Fault::use_after_release:
      raise_as<UseAfterReleaseError>(Kind::use_after_release, violation, *this);
    case core::Fault::orphan:
      raise_as<OrphanError>(Kind::orphan, violation, *this);
    case core::Fault::zombie:
      raise_as<ZombieError>(Kind::zombie, violation, *this);
    case core::Fault::uncommitted:
      raise_as<UncommittedError>(Kind::uncommitted, violation, *this);
    case core::Fault::in_flight:
      raise_as<InFlightError>(Kind::in_flight, violation, *this);
    case core::Fault::rank_divergence:  // needs a vote, which only Python has
    case core::Fault::corruption:
      break;
  }
  raise_as<CorruptionError>(Kind::corruption, violation, *this);
}

void LedgerState::exhausted() const {
  const core::Shortage& shortage = books.admission.shortage();
  auto error = Access::error<PoolExhausted>(
      core::text("wanted ", shortage.pool->describe(shortage.wanted), ", with ", shortage.available,
                 " available and ", shortage.draining, " draining",
                 shortage.never_fits ? "; it can never fit" : ""));
  error.pool = shortage.pool->name;
  error.wanted = shortage.wanted;
  error.available = shortage.available;
  error.draining = shortage.draining;
  error.never_fits = shortage.never_fits;
  throw error;
}

void LedgerState::warn(const std::string& message) const noexcept {
  try {
    if (log) return log(message);
    std::fprintf(stderr, "kvpool: %s\n", message.c_str());
  } catch (...) {
    // This may be a destructor, and `check` still reports an orphan.
  }
}

OrphansState::~OrphansState() {
  Lock lock(ledger->mutex);
  orphans = {};
}

}  // namespace kvpool::detail

void kvpool::OwnershipError::reclaim(bool pins, Site site) const {
  if (!state_) return;
  state_->ledger->locked([&] {
    for (auto& retired : state_->ledger->books.reclaim(state_->orphans, pins, detail::pack(site))) {
      if (auto* state = static_cast<detail::OwnerState*>(retired->handle)) {
        state->reason = "reclaimed as an orphan";
      }
    }
  });
}
