// From the books' violations and shortages to Python's errors.
#pragma once

#include <functional>

#include "bindings/sites.h"

namespace kvpool::bindings {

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

// What each acquiring call does first.
inline void report_drops(LedgerHandle& ledger) {
  if (ledger.books.has_unreported()) [[unlikely]] {
    if (auto violation = ledger.books.take_unreported()) deliver(*violation);
  }
}

template <class Call>
void surviving(Call call) {
  std::optional<core::Violation> found;
  try {
    return call();
  } catch (core::Violation& violation) {
    found = std::move(violation);
  }
  deliver(*found);
}

}  // namespace kvpool::bindings
