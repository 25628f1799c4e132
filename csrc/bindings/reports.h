// The books as plain Python data, for holders, snapshots and metrics.
#pragma once

#include "bindings/handles.h"
#include "core/ledger/holders.h"

namespace kvpool::bindings {

nb::object to_python(core::Usage usage);
// Ages are as of `now`.
nb::object to_python(const core::Holder& holder, int64_t now);
nb::list to_python(const std::vector<strict::Entry>& events, int64_t now);

}  // namespace kvpool::bindings
