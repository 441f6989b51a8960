#pragma once

#include "loading.hpp"

// Helpers for the loaders of formats that keep their scales in a separate tensor.

namespace tilewright::ops::detail {

/// Describes a checkpoint's quantised matrix of `n` rows, for packing.
struct Checkpoint {
  CodeType codes;
  ActivationFormat activations;
  Index n;
  Grouping grouping;
  AnyArray scales;  ///< It broadcasts to [blocks of rows, groups].
  Index block_rows = 1;

  /// Packs the weights. `zero_code(row, group)` gives an integer format's zero point, as a code.
  Result<Weights> pack(FunctionRef<void(Index, u8*)> read_codes,
                       std::optional<FunctionRef<Index(Index, Index)>> zero_code,
                       const Context& context) const;

 private:
  Status check_finite() const;
};

/// Checks and returns a checkpoint's grouping. A `size` of -1 means a whole row, and 0 means the
/// size that `groups` implies.
Result<Grouping> grouping_of(Index n, Index k, Index groups, Index size,
                             std::span<const Index> g_idx = {});

Status check_exactly(std::string_view name, const AnyArray& array, DType dtype);
Status check_like_scales(std::string_view name, const AnyArray& zero_points,
                         const AnyArray& scales);

inline void copy_row(const AnyArray& bytes, Index row, int added, u8* codes) {
  const Matrix<const u8> matrix = bytes.at<u8>({{}, {row, 1}, {0, bytes.columns()}});
  for (Index k = 0; k < matrix.columns(); ++k) codes[k] = static_cast<u8>(matrix(0, k) + added);
}

inline Index integer_at(const AnyArray& array, Index row, Index column) {
  return static_cast<Index>(array.first_at({{}, {row, 1}, {column, 1}}));
}

/// Views a vector as one column, with a value for each row. Other arrays are unchanged.
inline AnyArray as_column(const AnyArray& array) {
  return array.layout().rank() == 1 ? array.with_layout(array.layout().with_axis(0)) : array;
}

}  // namespace tilewright::ops::detail
