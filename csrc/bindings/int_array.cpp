#include "bindings/int_array.h"

#include <cstring>

#include "bindings/convert.h"

namespace kvpool::bindings {
namespace {

nb::object to_numpy(nb::handle tensor, const char* name) {
  try {
    return (nb::cast<bool>(tensor.attr("is_cpu")) ? nb::borrow(tensor) : tensor.attr("cpu")())
        .attr("numpy")();
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_RuntimeError)) throw;
    nb::raise_from(error, PyExc_TypeError,
                   "%s must be integers, got a tensor that cannot be read as such", name);
  }
}

}  // namespace

IntArray::IntArray(nb::handle given, const char* name, bool wrap_unsigned, int64_t from, int64_t to)
    : from_(from), to_(to) {
  constexpr const char* expected = "a list of ints, or an integer array";
  nb::object ids = nb::borrow(given);
  if (PyUnicode_Check(ids.ptr()) || PyAnySet_Check(ids.ptr()) || PyDict_Check(ids.ptr()))
    wrong_type(name, expected, ids);
  bool is_list = PyList_Check(ids.ptr()) || PyTuple_Check(ids.ptr());
  if (!is_list && !PyObject_CheckBuffer(ids.ptr()) &&
      nb::hasattr(ids, "is_cpu")) {  // a torch tensor
    ids = to_numpy(ids, name);
  }
  if (is_list || !PyObject_CheckBuffer(ids.ptr())) {
    ids_ = copy_ = to_ints(ids, name, expected, wrap_unsigned, from_, to_);
    return;
  }
  if (PyObject_GetBuffer(ids.ptr(), &buffer_, PyBUF_RECORDS_RO) < 0) throw nb::python_error();
  read_buffer(name);
}

void IntArray::read_buffer(const char* name) {
  if (buffer_.ndim != 1) core::bad_argument(name, " must have one dimension, got ", buffer_.ndim);
  std::string_view format = buffer_.format ? buffer_.format : "B";
  if (format.size() == 2 && std::strchr("@=<", format[0])) format.remove_prefix(1);
  bool is_signed = format.size() == 1 && std::strchr("bhilqn", format[0]);
  if (!is_signed && !(format.size() == 1 && std::strchr("BHILQN", format[0]))) {
    throw nb::type_error(core::text(name,
                                    " must be integers in this machine's byte order, got "
                                    "an array of the format ",
                                    core::quoted(format))
                             .c_str());
  }
  to_ = std::min<int64_t>(to_, buffer_.len / buffer_.itemsize);
  from_ = std::min(from_, to_);
  switch (buffer_.itemsize) {
    case 1:
      return is_signed ? widen<int8_t>() : widen<uint8_t>();
    case 2:
      return is_signed ? widen<int16_t>() : widen<uint16_t>();
    case 4:
      return is_signed ? widen<int32_t>() : widen<uint32_t>();
  }
  if (!PyBuffer_IsContiguous(&buffer_, 'C') || uintptr_t(buffer_.buf) % 8) return widen<int64_t>();
  ids_ = {static_cast<const int64_t*>(buffer_.buf) + from_, size_t(to_ - from_)};
}

template <class T>
void IntArray::widen() {
  Py_ssize_t stride = buffer_.strides ? buffer_.strides[0] : buffer_.itemsize;
  if (stride == sizeof(T) && uintptr_t(buffer_.buf) % sizeof(T) == 0) {
    copy_.assign(static_cast<const T*>(buffer_.buf) + from_,
                 static_cast<const T*>(buffer_.buf) + to_);
  } else {
    copy_.resize(to_ - from_);
    for (Py_ssize_t i = from_; i < to_; ++i) {
      T value;
      std::memcpy(&value, static_cast<const char*>(buffer_.buf) + i * stride, sizeof(T));
      copy_[i - from_] = value;
    }
  }
  ids_ = copy_;
}

}  // namespace kvpool::bindings
