#pragma once

#include "tilewright/epilogue/functions.hpp"

// Trees that depend on where an element is.

namespace tilewright {
namespace epilogue {

struct RowIndex : Node<RowIndex> {
  static auto bind(const Tile& finished) {
    return [first = finished.place.rows.begin]<class Lanes>(const Lanes& lanes) TILEWRIGHT_INLINE {
      return Lanes::Vector::splat(static_cast<f32>(first + lanes.row));
    };
  }
};

struct ColumnIndex : Node<ColumnIndex> {
  static auto bind(const Tile& finished) {
    return [first = finished.place.columns.begin]<class Lanes>(const Lanes& lanes)
               TILEWRIGHT_INLINE {
                 return tile::lane_numbers<typename Lanes::Vector>() + (first + lanes.column);
               };
  }
};

}  // namespace epilogue

/// An element's row and column: in the output for an epilogue, and in the tile for a tile program.
/// They are f32, and so exact up to 2^24.
inline constexpr epilogue::RowIndex row_index;
inline constexpr epilogue::ColumnIndex column_index;

/// `x` where column ≤ row + `diagonal`, and `fill` elsewhere, whatever `x` is there.
template <epilogue::Term X>
auto lower_triangle(const X& x, Index diagonal = 0, f32 fill = 0) {
  return where(row_index + diagonal < column_index, fill, x);
}

/// `x` where column ≥ row + `diagonal`, and `fill` elsewhere.
template <epilogue::Term X>
auto upper_triangle(const X& x, Index diagonal = 0, f32 fill = 0) {
  return where(column_index < row_index + diagonal, fill, x);
}

}  // namespace tilewright
