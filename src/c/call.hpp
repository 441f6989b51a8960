#pragma once

#include <new>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/ops/matmul.hpp"
#include "tilewright/tilewright.h"

struct tw_weights {
  tilewright::ops::Weights value;
};

namespace tilewright::detail {

/// Converts the arguments of one call from C. It records the first error in `status()`, and returns
/// a harmless stand-in for a wrong argument, so that a caller checks only once.
class Arguments {
 public:
  const Status& status() const { return status_; }

  /// Records an error if `pointer` is null, and returns whether it is valid.
  bool require(std::string_view name, const void* pointer);

  AnyArray array(std::string_view name, const tw_array* given);
  AnyOutput output(std::string_view name, const tw_array* given);
  std::optional<AnyArray> optional(std::string_view name, const tw_array* given);
  DType dtype(std::string_view name, tw_dtype given);
  std::string_view text(std::string_view name, const char* given);
  ops::LinearWeights weights(std::string_view name, const tw_weights* given);
  std::optional<Norm> norm(const tw_norm* given);
  ops::Activation activation(const char* name, ops::Activation otherwise = ops::Activation::none);
  ActivationFormat activations(const char* name);

  /// Views a contiguous matrix. `data` may be null if the matrix is empty.
  template <class T>
  Matrix<T> matrix(std::string_view name, T* data, Index rows, Index columns) {
    return row_major(data, has_elements(name, data, rows, columns) ? rows : 0, columns);
  }

  template <class T>
  std::span<T> list(std::string_view name, T* data, Index count) {
    return {data, has_elements(name, data, 1, count) ? static_cast<std::size_t>(count) : 0};
  }

  void refuse(const Status& reason) {
    if (status_.ok()) status_ = reason;
  }

 private:
  bool has_elements(std::string_view name, const void* data, Index rows, Index columns);

  Status status_;
};

/// Runs the body of a C function. Its failure or exception becomes a code and the thread's message.
tw_status call_from_c(FunctionRef<Status(Arguments&)> body) noexcept;

/// The body of a function that gives its caller a new handle to what `make` returns.
template <class Handle, class Make>
tw_status create(std::string_view name, Handle** handle, const Make& make) {
  return call_from_c([&](Arguments& given) -> Status {
    if (!given.require(name, handle)) return given.status();
    *handle = nullptr;
    auto made = make(given);
    TILEWRIGHT_TRY(made.status());
    *handle = new Handle{std::move(*made)};
    return {};
  });
}

template <class Options>
Options or_defaults(const Options* options) {
  return options != nullptr ? *options : Options{};
}

}  // namespace tilewright::detail
