#include "bindings/convert.h"

namespace kvpool::bindings {
namespace {

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

void wrong_type(const char* name, const char* expected, nb::handle got) {
  nb::str type = nb::steal<nb::str>(PyType_GetName(Py_TYPE(got.ptr())));
  throw nb::type_error(
      core::text(name, " must be ", expected, ", got ", core::printable(type.c_str())).c_str());
}

int64_t to_int_slowly(nb::handle value, const char* name, bool wrap_unsigned) {
  if (PyBool_Check(value.ptr()) || !PyIndex_Check(value.ptr())) wrong_type(name, "an int", value);
  nb::object number = checked(PyNumber_Index(value.ptr()));
  int overflow;
  int64_t result = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow > 0 && wrap_unsigned) {
    result = int64_t(PyLong_AsUnsignedLongLong(number.ptr()));
    if (!PyErr_Occurred()) return result;
    PyErr_Clear();
  }
  if (overflow) core::bad_argument(name, " must fit in 64 bits, got a larger int");
  return result;
}

std::string to_text(nb::handle value, const char* name) {
  if (!PyUnicode_Check(value.ptr())) wrong_type(name, "a str", value);
  Py_ssize_t size;
  if (const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size)) return {text, size_t(size)};
  PyErr_Clear();
  nb::object bytes = checked(PyUnicode_AsEncodedString(value.ptr(), "utf-8", "surrogatepass"));
  return {PyBytes_AS_STRING(bytes.ptr()), size_t(PyBytes_GET_SIZE(bytes.ptr()))};
}

nb::str from_text(std::string_view text) {
  return nb::borrow<nb::str>(
      checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass")));
}

core::Name to_name(nb::handle id) {
  if (PyUnicode_Check(id.ptr())) return {to_text(id, "id")};
  if (!PyLong_Check(id.ptr()) || PyBool_Check(id.ptr())) wrong_type("id", "a str or an int", id);
  return {to_text(checked(PyNumber_ToBase(id.ptr(), 10)), "id"), true};
}

nb::object from_name(const core::Name& name) {
  if (name.is_number) return checked(PyLong_FromString(name.text.c_str(), nullptr, 10));
  return from_text(name.text);
}

Items::Items(nb::handle iterable, const char* name, const char* expected) {
  PyObject* object = iterable.ptr();
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) [[likely]] {
    sequence_ = nb::borrow(iterable);
    return;
  }
  if (!Py_TYPE(object)->tp_iter && !PySequence_Check(object)) wrong_type(name, expected, iterable);
  sequence_ = checked(PySequence_List(object));
}

std::vector<int64_t> to_ints(nb::handle values, const char* name, const char* expected,
                             bool wrap_unsigned, size_t from, size_t to) {
  // One call converts a whole array, where iterating would make an object for each element.
  nb::object source = nb::borrow(values);
  if (!PyList_Check(values.ptr()) && !PyTuple_Check(values.ptr()) &&
      nb::hasattr(values, "tolist")) {
    source = values.attr("tolist")();
  }
  Items items(source, name, expected);
  std::span<PyObject* const> members = *items;
  size_t size = members.size();
  to = std::min(to, size);
  std::vector<int64_t> numbers(to - std::min(from, to));
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (PyLong_CheckExact(members[from + i])) [[likely]] {
      numbers[i] = to_int(members[from + i], name, wrap_unsigned);
      continue;
    }
    numbers[i] = to_int(nb::borrow(members[from + i]), name, wrap_unsigned);
    members = *items;  // its `__index__` may have changed the list
    if (members.size() != size) core::bad_argument(name, " changed while it was being read");
  }
  return numbers;
}

CountsArgument::CountsArgument(nb::handle value, const char* name) : name_(name) {
  bool single = PyLong_Check(value.ptr());
  if (!single && PyIndex_Check(value.ptr())) {  // arrays have `__index__` too
    single = nb::cast<int>(nb::getattr(value, "ndim", nb::int_(0))) == 0;
  }
  if (single) {
    all_ = to_int(value, name);
  } else {
    each_ = to_ints(value, name, "an int, or a list of ints");
  }
}

core::Counts CountsArgument::of(size_t members) const {
  if (!each_) return {all_};
  if (each_->size() != members) {
    core::bad_argument(name_, " must be one count or ", members, " of them, got ", each_->size());
  }
  return {0, each_->data()};
}

LedgerHandle& to_ledger(nb::handle value) {
  if (!nb::isinstance<LedgerHandle>(value)) wrong_type("ledger", "a Ledger", value);
  if (!nb::inst_ready(value)) {
    throw nb::type_error("ledger must be a Ledger, got one whose Ledger.__init__ has not run");
  }
  return *nb::inst_ptr<LedgerHandle>(value);
}

void no_memory() {
  core::bad_argument(
      "kvpool needs tensors with memory, but torch made one without, as it does "
      "under FakeTensorMode");
}

backends::Anchors to_anchors(nb::handle storages) {
  constexpr size_t kWords = 4;  // a StorageImpl is far longer, and begins with its address
  backends::Anchors anchors;
  for (nb::handle storage : storages) {
    // torch does not promise `_cdata`, so it is only a shortcut to what `data_ptr` says.
    std::span<const uintptr_t> record;
    if (uintptr_t at = 0; nb::try_cast(nb::getattr(storage, "_cdata", nb::none()), at) && at) {
      record = {to_pointer<uintptr_t>(at), kWords};
    }
    anchors.add(record, [storage] {
      nb::error_scope in_flight;  // strict mode has work to queue in destructors too
      return nb::cast<uintptr_t>(storage.attr("data_ptr")());
    });
  }
  return anchors;
}

std::optional<std::span<core::Owner* const>> if_owners(LedgerHandle& ledger, const Items& items) {
  return ledger.owners.of(*items, [](PyObject* item, core::Owner*& record) {
    return is_owner(item) && (record = payload<OwnerHandle>(item).record.get(), true);
  });
}

std::optional<std::span<core::Lease* const>> if_sequences(LedgerHandle& ledger,
                                                          const Items& items) {
  return ledger.sequences.of(*items, [](PyObject* item, core::Lease*& record) {
    return is_lease(item, core::Kind::kv) && (record = &lease_in(item), true);
  });
}

std::span<core::Lease* const> to_sequences(LedgerHandle& ledger, const Items& items) {
  if (auto seqs = if_sequences(ledger, items)) return *seqs;
  auto is_sequence = [](PyObject* item) { return is_lease(item, core::Kind::kv); };
  wrong_type("each of seqs", "a KVLease", *std::ranges::find_if_not(*items, is_sequence));
}

}  // namespace kvpool::bindings
