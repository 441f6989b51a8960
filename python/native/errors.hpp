#pragma once

#include <nanobind/nanobind.h>

#include "tilewright/core/status.hpp"

namespace tilewright::python {

namespace nb = nanobind;

/// Raises a failed Status as ValueError, TypeError or MemoryError. Needs the GIL.
[[noreturn]] inline void raise(const Status& status) {
  PyObject* type = status.code() == StatusCode::invalid_type    ? PyExc_TypeError
                   : status.code() == StatusCode::out_of_memory ? PyExc_MemoryError
                                                                : PyExc_ValueError;
  PyErr_SetString(type, status.message().c_str());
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

template <class Function>
auto without_gil(const Function& function) {
  const nb::gil_scoped_release release;
  return function();
}

/// Takes a new reference from the C API, or raises the error that a null one stands for.
inline nb::object own(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }
inline std::string class_name(nb::handle object) { return text_of(object.type().attr("__name__")); }

}  // namespace tilewright::python
