// What all of the handles and errors need.
#pragma once

#include <source_location>

namespace kvpool {

namespace detail {
struct Access;
struct LedgerState;
struct PoolState;
struct BlocksState;
struct StoreState;
struct OwnerState;
struct LeaseState;
struct PinState;
struct CacheState;
struct OrphansState;
}  // namespace detail

// The caller's line, for errors. A wrapper can pass on its own caller's.
using Site = std::source_location;

}  // namespace kvpool
