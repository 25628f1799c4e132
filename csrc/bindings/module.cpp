#include "bindings/classes.h"

NB_MODULE(_native, module) {
  using namespace kvpool::bindings;
  // A scheduler's leases are often still alive at exit, and that is no leak of nanobind's.
  nb::set_leak_warnings(false);
  module.attr("COMPILER") = KVPOOL_COMPILER;
  module.attr("MAX_UNITS") = kvpool::core::kMaxUnits;
  module.attr("MAX_PAGE_SIZE") = kvpool::core::kMaxPageSize;
  module.def("register_callbacks", [module = nb::handle(module)](nb::module_ given) {
    hooks = given.release();
    // Only now, since the stub's generator skips a class that claims to be from elsewhere.
    for (const char* name : {"Backup", "BackupStore", "BlockKVPool", "BlockStatePool", "Blocks",
                             "CopyPlan", "Fence", "KVLease", "Lease", "Ledger", "Owner", "Pin",
                             "Pool", "PrefixCache", "SlotLease", "SlotPool", "StateLease"})
      module.attr(name).attr("__module__") = "kvpool";
    for (const char* name : {"ShadowLease", "ShadowPool"})
      module.attr(name).attr("__module__") = "kvpool.shadow";
    // Their layouts are equal, so Python would let `__class__` turn one kind into another.
    for (PyTypeObject* type : handle_types.lease) type->tp_flags |= Py_TPFLAGS_IMMUTABLETYPE;
  });
  bind_sites(module);
  bind_errors(module);
  bind_owner(module);
  bind_leases(module);
  bind_pin(module);
  bind_ledger(module);
  bind_pools(module);
  bind_plans(module);
  bind_blocks(module);
  bind_prefix_cache(module);
  bind_shadow(module);
  bind_tables(module);
  bind_internal(module);
  // The type of native methods is this module's own (NB_DOMAIN), and its slot stays as it is.
  module.def("show_getter", [type = Py_TYPE(nb::object(module.attr("Ledger").attr("owner")).ptr())](
                                nb::handle get) {
    nb::borrow<nb::dict>(type->tp_dict)["__get__"] = get;
    PyType_Modified(type);
  });
}
