#pragma once

#include <nanobind/nanobind.h>

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright::python {

namespace nb = nanobind;

/// tilewright.dist.CommError, once the module is loaded.
inline PyObject* comm_error_type = nullptr;

/// Raises a failed Status as ValueError, TypeError, MemoryError or CommError. Needs the GIL.
[[noreturn]] inline void raise(const Status& status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();  // A pending error is the cause.

  PyObject* type = status.code() == StatusCode::invalid_type    ? PyExc_TypeError
                   : status.code() == StatusCode::out_of_memory ? PyExc_MemoryError
                   : status.code() == StatusCode::comm_error    ? comm_error_type
                                                                : PyExc_ValueError;
  // The message may quote a file in any encoding, so invalid UTF-8 is replaced.
  const std::string& message = status.message();
  PyErr_SetObject(
      type, nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace")).ptr());
  throw nb::python_error();
}

inline void check(const Status& status) {
  if (!status.ok()) raise(status);
}

template <class T>
T unwrap(Result<T> result) {
  check(result.status());
  return std::move(*result);
}

/// Takes a new reference from the C API, or raises the error that a null one stands for.
inline nb::object own(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }
inline std::string class_name(nb::handle object) { return text_of(object.type().attr("__name__")); }

// nanobind's own conversions would fail with the whole signature, and not name the argument.

/// Returns a view of a Python string, which lasts as long as `object`.
inline std::string_view string_argument(nb::handle object, std::string_view name) {
  if (!nb::isinstance<nb::str>(object)) {
    raise(invalid_type(name, " is of type ", class_name(object), "; it must be a string"));
  }
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

/// Refuses an array in place of a number while a graph records, as a replay would not read it.
inline void refuse_recorded_array(nb::handle object, std::string_view name) {
  if (tilewright::detail::recording != nullptr && nb::hasattr(object, "__dlpack__"))
    raise(invalid_type(name, " is an array; a graph fixes it, so it must be a number"));
}

inline Index integer_argument(nb::handle object, std::string_view name) {
  refuse_recorded_array(object, name);
  if (PyIndex_Check(object.ptr()) == 0 || PyBool_Check(object.ptr())) {
    raise(invalid_type(name, " is of type ", class_name(object), "; it must be an integer"));
  }
  int overflow = 0;
  const Index value =
      PyLong_AsLongLongAndOverflow(own(PyNumber_Index(object.ptr())).ptr(), &overflow);
  if (overflow == 0) return value;
  raise(invalid_value(name, " is ", text_of(object), "; it must fit in 64 bits"));
}

inline float number_argument(nb::handle object, std::string_view name) {
  refuse_recorded_array(object, name);
  if (double value = 0; nb::try_cast(object, value)) return static_cast<float>(value);
  raise(invalid_type(name, " is of type ", class_name(object), "; it must be a number"));
}

inline std::optional<Index> optional_integer(nb::handle object, std::string_view name) {
  if (object.is_none()) return std::nullopt;
  return integer_argument(object, name);
}

inline std::optional<float> optional_number(nb::handle object, std::string_view name) {
  if (object.is_none()) return std::nullopt;
  return number_argument(object, name);
}

/// Converts a flag. None is false. A string is refused, as even "false" would count as true.
inline bool flag_argument(nb::handle object, std::string_view name) {
  const int truth = nb::isinstance<nb::str>(object) ? -1 : PyObject_IsTrue(object.ptr());
  if (truth >= 0) return truth != 0;
  PyErr_Clear();
  raise(invalid_type(name, " is of type ", class_name(object), "; it must be True or False"));
}

}  // namespace tilewright::python
