// Between Python's values and the books'. Each error says what was expected and what came.
#pragma once

#include <cmath>

#include "bindings/handles.h"

namespace kvpool::bindings {

[[noreturn, gnu::cold, gnu::noinline]] void wrong_type(const char* name, const char* expected,
                                                       nb::handle got);

[[gnu::noinline]] int64_t to_int_slowly(nb::handle value, const char* name, bool wrap_unsigned);
inline int64_t to_int(nb::handle value, const char* name, bool wrap_unsigned = false) {
  auto* number = reinterpret_cast<PyLongObject*>(value.ptr());
  if (PyLong_CheckExact(number)) [[likely]] {  // nearly all have one digit, of 30 bits
#if PY_VERSION_HEX < 0x030C0000
    if (size_t(Py_SIZE(number)) <= 1) return Py_SIZE(number) * int64_t(number->ob_digit[0]);
#else
    if (PyUnstable_Long_IsCompact(number)) return PyUnstable_Long_CompactValue(number);
#endif
  }
  return to_int_slowly(value, name, wrap_unsigned);
}

inline double to_timeout(nb::handle value) {
  double seconds = INFINITY;
  if (!value.is_none() && !nb::try_cast(value, seconds)) {
    wrong_type("timeout", "a number of seconds, or None", value);
  }
  return seconds;
}

// Lone surrogates, which a client can put in a request's id, survive the round trip.
std::string to_text(nb::handle value, const char* name);
nb::str from_text(std::string_view text);
core::Name to_name(nb::handle id);
nb::object from_name(const core::Name& name);

// The members of any iterable. They are borrowed, so read them just before the call into the books.
class Items {
 public:
  Items(nb::handle iterable, const char* name, const char* expected);
  std::span<PyObject* const> operator*() const {
    return {PySequence_Fast_ITEMS(sequence_.ptr()),
            size_t(PySequence_Fast_GET_SIZE(sequence_.ptr()))};
  }

 private:
  nb::object sequence_;
};

std::vector<int64_t> to_ints(nb::handle values, const char* name, const char* expected,
                             bool wrap_unsigned = false, size_t from = 0, size_t to = SIZE_MAX);

// One int, or one for each member of a batch.
class CountsArgument {
 public:
  CountsArgument(nb::handle value, const char* name);
  core::Counts of(size_t members) const;

 private:
  const char* name_;
  int64_t all_ = 0;
  std::optional<std::vector<int64_t>> each_;
};

inline bool is_owner(nb::handle value) { return Py_TYPE(value.ptr()) == handle_types.owner; }
inline bool is_lease(nb::handle value, core::Kind kind) {
  return Py_TYPE(value.ptr()) == handle_types.lease[int(kind)];
}
inline bool is_lease(nb::handle value) {
  return std::ranges::find(handle_types.lease, Py_TYPE(value.ptr())) !=
         std::end(handle_types.lease);
}
inline core::Lease& lease_in(nb::handle value) { return *payload<LeaseHandle>(value).record; }

inline OwnerHandle& to_owner(nb::handle value, const char* name = "owner") {
  if (!is_owner(value)) [[unlikely]] {
    wrong_type(name, "an Owner, from ledger.owner(id)", value);
  }
  return payload<OwnerHandle>(value);
}

LedgerHandle& to_ledger(nb::handle value);

// In the ledger's scratch, until Python code next runs. The first two give nothing for a list that
// has anything else.
std::optional<std::span<core::Owner* const>> if_owners(LedgerHandle& ledger, const Items& items);
std::optional<std::span<core::Lease* const>> if_sequences(LedgerHandle& ledger, const Items& items);
std::span<core::Lease* const> to_sequences(LedgerHandle& ledger, const Items& items);

inline const core::Pool* first_kv_pool(const Items& items) {
  auto seq =
      std::ranges::find_if(*items, [](PyObject* it) { return is_lease(it, core::Kind::kv); });
  return seq == (*items).end() ? nullptr : lease_in(*seq).pool;
}

template <class T>
T* to_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

[[noreturn, gnu::cold, gnu::noinline]] void no_memory();

// The address of a tensor of `count` elements that is about to be read or written.
template <class T>
T* to_memory(uintptr_t address, size_t count) {
  if (!address && count) no_memory();
  return to_pointer<T>(address);
}

// Watches torch's storages, which the caller keeps alive.
backends::Anchors to_anchors(nb::handle storages);

}  // namespace kvpool::bindings
