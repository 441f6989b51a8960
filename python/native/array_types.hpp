#pragma once

#include "errors.hpp"
#include "tilewright/core/checks.hpp"

// Helpers for reading the arrays of NumPy, torch and DLPack.

namespace tilewright::python {

using tilewright::detail::Kinds;

inline constexpr std::array all_dtypes{DType::f32, DType::f16, DType::bf16,    DType::i8,
                                       DType::u8,  DType::i32, DType::f8_e4m3, DType::f8_e5m2};

/// Returns the type's name as NumPy and torch spell it.
inline const char* long_name(DType dtype) {
  return std::array{"float32", "float16", "bfloat16",      "int8",
                    "uint8",   "int32",   "float8_e4m3fn", "float8_e5m2"}[static_cast<std::size_t>(
      dtype)];
}

inline bool is_among(std::optional<DType> dtype, Kinds kinds) {
  return dtype && admits(kinds, *dtype);
}

[[noreturn]] inline void refuse_type(std::string_view name, std::string_view type, Kinds kinds) {
  raise(invalid_type(name, " has type ", type, "; it must be ", list_of(kinds, long_name)));
}

/// Builds a layout from `extent(i)` and `stride(i)`, which count axes from the outermost.
template <class Extent, class Stride>
ArrayLayout layout_of(std::string_view name, Index rank, const Extent& extent,
                      const Stride& stride) {
  if (rank > max_rank) {
    raise(invalid_value(name, " has ", rank, " dimensions; it must have at most ", max_rank));
  }
  ArrayLayout layout;
  for (int axis = 0; axis < rank; ++axis) {
    const auto position = static_cast<std::size_t>(rank - 1 - axis);
    layout.set(axis, extent(position), stride(position));
  }
  return layout;
}

}  // namespace tilewright::python
