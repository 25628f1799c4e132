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
[[gnu::cold, gnu::noinline]] void deliver(const core::Violation& violation,
                                          const std::function<void()>& if_interrupted = {});

// Counts an orphan, and hands it to `on_violation` or else to the log.
void log_violation(const core::Violation& violation);

// For a destructor, which cannot raise: runs `drop(site)`, and logs the orphan that it returns.
[[gnu::cold, gnu::noinline]] void log_drop(
    LedgerHandle& ledger,
    const std::function<std::optional<core::Violation>(core::Site)>& drop) noexcept;

// Sets PoolExhaustedError and returns the null that makes nanobind raise it. A C++ throw would
// cost several microseconds, and a full pool is ordinary.
[[gnu::noinline]] nb::object exhausted(const LedgerHandle& ledger);

// Returns false if the call threw a violation that `on_violation` then took.
template <class Call>
bool surviving(Call call) {
  std::unique_ptr<core::Violation> found;  // GCC would zero all of an optional, on every call
  try {
    call();
    return true;
  } catch (core::Violation& violation) {
    found = std::make_unique<core::Violation>(std::move(violation));
  }
  deliver(*found);
  return false;
}

// Makes a call that takes units of `pool` (null if it cannot run short) and gives null if it does.
// After an orphan that `on_violation` took, it is made again.
template <class Call>
nb::object acquiring(LedgerHandle& ledger, const core::Pool* pool, Call call) {
  if (ledger.on_acquire && pool && pool->handle) [[unlikely]] {
    nb::object(ledger.on_acquire)(nb::borrow(static_cast<PyObject*>(pool->handle)));
  }
  nb::object result;
  while (!surviving([&] { result = call(); })) {
  }
  return result ? std::move(result) : exhausted(ledger);
}

inline nb::object none_if(bool done) { return done ? nb::none() : nb::object(); }

}  // namespace kvpool::bindings
