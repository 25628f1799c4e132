// What the bound classes share.
#pragma once

#include "bindings/handles.h"

namespace kvpool::bindings {

using namespace nb::literals;

// An argument that the binding checks itself, None included, to say what it expected.
inline auto operator""_any(const char* name, size_t) { return nb::arg(name).none(); }
// Such arguments have no types of their own, so `help()` and the stub get them from a signature.
inline auto operator""_sig(const char* text, size_t) { return nb::sig(text); }

void bind_ledger(nb::module_& module);
void bind_owner(nb::module_& module);
void bind_leases(nb::module_& module);
void bind_pin(nb::module_& module);
void bind_pools(nb::module_& module);
void bind_blocks(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_prefix_cache(nb::module_& module);
void bind_tables(nb::module_& module);
void bind_shadow(nb::module_& module);
void bind_batches(nb::module_& module, nb::class_<LedgerHandle> ledger);
void bind_fence(nb::module_& module, nb::class_<LedgerHandle> ledger);
void bind_reports(nb::module_& module, nb::class_<LedgerHandle> ledger);
void bind_internal(nb::module_& module);
void bind_errors(nb::module_& module);
void bind_sites(nb::module_& module);

template <class T>
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<T>(self)->traverse(visit, arg) : 0;
}

template <class T>
int clear(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<T>(self)->clear();
  return 0;
}

inline PyObject* refuse_new(PyTypeObject* type, PyObject*, PyObject*) {
  return PyErr_Format(PyExc_TypeError, "%s cannot be constructed: its ledger or pool hands it out",
                      type->tp_name);
}

// Makes a class take part in cycle collection. Unless `Constructible`, only kvpool can make one.
template <class T, bool Constructible = true>
nb::type_slots collected() {
  static PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(traverse<T>)},
      {Py_tp_clear, reinterpret_cast<void*>(clear<T>)},
      {Constructible ? 0 : Py_tp_new, reinterpret_cast<void*>(refuse_new)},
      {0, nullptr}};
  return nb::type_slots(slots);
}

// A copy of a lease would be a second way to spend it, and in another process it would mean
// nothing.
template <class Class>
Class uncopied(Class cls) {
  cls.def(
         "__copy__", [](nb::object self) { return self; }, "def __copy__(self) -> Self"_sig)
      .def(
          "__deepcopy__", [](nb::object self, nb::handle) { return self; }, nb::arg().none(),
          "def __deepcopy__(self, memo: object, /) -> Self"_sig)
      .def(
          "__reduce__",
          [](nb::handle self) {
            PyErr_Format(PyExc_TypeError,
                         "cannot pickle %R: it means something only in its own process; send the "
                         "owner's id instead",
                         self.ptr());
            throw nb::python_error();
          },
          "def __reduce__(self) -> NoReturn"_sig);
  return cls;
}

// A new object of `type`, whose T is built in place by `construct(where, object)`.
template <class T, class Construct>
nb::object make(nb::handle type, Construct construct) {
  nb::object self = nb::inst_alloc(type);
  T* at = nb::inst_ptr<T>(self);
  payload_offset<T> = reinterpret_cast<char*>(at) - reinterpret_cast<char*>(self.ptr());
  construct(at, self);
  nb::inst_mark_ready(self);
  return self;
}

// For a constructor, once its arguments are converted: that can run `__init__` on the same object.
inline void require_blank(nb::handle self) {
  if (nb::inst_ready(self)) throw nb::type_error("this object cannot be initialised twice");
}

}  // namespace kvpool::bindings
