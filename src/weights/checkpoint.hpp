#pragma once

#include "loading.hpp"

// What the loaders of formats whose scales are a tensor of their own share.

namespace tilewright::ops::detail {

struct Checkpoint {
  CodeType codes;
  ActivationFormat activations;
  Index n;
  Grouping grouping;
  AnyArray scales;  ///< It broadcasts to [blocks of rows, groups].
  Index block_rows = 1;

  /// `zero_code(row, group)` is an integer format's zero point, as a code.
  Result<Weights> pack(FunctionRef<void(Index, u8*)> read_codes,
                       std::optional<FunctionRef<Index(Index, Index)>> zero_code,
                       const Context& context) const;

 private:
  Status check_finite() const;
};

/// Checkpoints give a `size` of -1 for a whole row. With 0, it is the one that `groups` implies.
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

/// A vector has one for each row.
inline AnyArray as_column(const AnyArray& array) {
  return array.layout().rank() == 1 ? array.with_layout(array.layout().with_axis(0)) : array;
}

}  // namespace tilewright::ops::detail
