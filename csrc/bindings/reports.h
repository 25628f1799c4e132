// The books as plain Python data, for holders, snapshots and metrics.
#pragma once

#include "bindings/handles.h"
#include "core/holders.h"

namespace kvpool::bindings {

nb::object to_python(const core::Holder& holder);
nb::list to_python(const std::vector<memcheck::Event>& events);

}  // namespace kvpool::bindings
