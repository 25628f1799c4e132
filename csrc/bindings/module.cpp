#include "bindings/classes.h"

NB_MODULE(_native, module) {
  using namespace kvpool::bindings;
  // A scheduler's tokens are often still alive at exit, and that is no leak of nanobind's.
  nb::set_leak_warnings(false);
  module.attr("COMPILER") = KVPOOL_COMPILER;
  module.attr("MAX_UNITS") = kvpool::core::kMaxUnits;
  module.attr("MAX_PAGE_SIZE") = kvpool::core::kMaxPageSize;
  bind_sites(module);
  bind_errors(module);
  bind_owner(module);
  bind_leases(module);
  bind_pin(module);
  bind_ledger(module);
  bind_pools(module);
  bind_prefix_cache(module);
  bind_shadow(module);
  bind_tables(module);
}
