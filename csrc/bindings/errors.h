// From the books' violations and shortages to Python's errors.
#pragma once

#include <functional>

#include "bindings/sites.h"

namespace kvpool::bindings {

inline bool finalizing() {
#if PY_VERSION_HEX < 0x030D0000
  return _Py_IsFinalizing();
#else
  return Py_IsFinalizing();
#endif
}

// Hands a violation to `on_violation` if the call can go on without it, and else raises it.
[[gnu::cold, gnu::noinline]] void deliver(const core::Violation& violation);

// Delivers a violation that kvpool's Python half found. `story` holds pairs of role and site.
void violate(LedgerHandle& ledger, nb::handle error, nb::handle headline, nb::handle owner,
             nb::handle story);

// For a destructor, which cannot raise: runs `drop(site)`, and logs the orphan that it returns.
[[gnu::cold, gnu::noinline]] void log_drop(
    LedgerHandle& ledger,
    const std::function<std::optional<core::Violation>(core::Site)>& drop) noexcept;

// Sets PoolExhaustedError and returns the null that makes nanobind raise it. A C++ throw would
// cost several microseconds, and a full pool is ordinary.
[[gnu::noinline]] nb::object exhausted(const LedgerHandle& ledger);

// A `kvpool._journal.Journal`, made on first use.
nb::object journal_of(LedgerHandle& ledger);

[[gnu::cold, gnu::noinline]] void before_acquiring(LedgerHandle& ledger, const core::Pool* pool);

// What each acquiring call does first.
inline void begin_acquiring(LedgerHandle& ledger, const core::Pool* pool) {
  if (ledger.books.has_unreported() || ledger.on_acquire) [[unlikely]] {
    before_acquiring(ledger, pool);
  }
}

// Returns false if the call threw a violation that `on_violation` then took.
template <class Call>
bool surviving(Call call) {
  std::optional<core::Violation> found;
  try {
    call();
    return true;
  } catch (core::Violation& violation) {
    found = std::move(violation);
  }
  deliver(*found);
  return false;
}

}  // namespace kvpool::bindings
