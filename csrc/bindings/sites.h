// Call sites. Recording one is a look-up and no allocation; it is resolved only for a report.
#pragma once

#include "bindings/handles.h"

namespace kvpool::bindings {

// For a call that keeps no site: its error is built before it returns, so it can look then.
inline constexpr core::Site kHere{1};

// The innermost line outside kvpool; in strict mode, with its callers.
core::Site caller(const LedgerHandle& ledger);
// The same, but safe in a destructor, where the innermost frame may be half gone.
core::Site caller_carefully(bool with_stack);

// A `kvpool.CallSite`.
nb::object resolve(core::Site site, const std::string& role = "");

}  // namespace kvpool::bindings
