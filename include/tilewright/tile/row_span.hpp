#pragma once

#include <optional>

#include "tilewright/tile/row.hpp"

namespace tilewright::tile::detail {

/// A range of rows and columns of an Array, with rows numbered consecutively across the matrices of
/// its batch. T is void, or const void.
template <class T>
struct RowSpan {
  Array<T> array;
  Range rows;
  Range columns;

  static RowSpan whole(const Array<T>& array) {
    return {array, {0, array.layout().batch_count() * array.rows()}, {0, array.columns()}};
  }

  operator RowSpan<const void>() const requires(!std::is_const_v<T>) {
    return {array, rows, columns};
  }

  /// Returns a part of the span. The ranges are relative to its first row and column.
  RowSpan slice(Range own_rows, Range own_columns) const {
    return {array, rows.part(own_rows.begin, own_rows.size),
            columns.part(own_columns.begin, own_columns.size)};
  }

  AnyRow<T> row(Index number) const { return AnyRow<T>(array, rows.begin + number).slice(columns); }

  /// Returns whether the span's elements are contiguous in memory.
  bool is_flat() const {
    const ArrayLayout& layout = array.layout();
    Index pitch = 1;
    for (int axis = 0; axis < (rows.size > 1 ? layout.rank() : 1); pitch *= layout.extent(axis++)) {
      if (layout.extent(axis) > 1 && layout.stride(axis) != pitch) return false;
    }
    return rows.size == 1 || columns.size == array.columns();
  }

  /// Views the whole span as one row. Requires `is_flat()`.
  AnyRow<T> flat() const {
    return {row(0).address(0), array.dtype(), {rows.size * columns.size, 1}};
  }

  /// Views the span as an array of rank 2, if it lies within one matrix or is flat.
  std::optional<Array<T>> matrix() const {
    const ArrayLayout& layout = array.layout();
    const bool is_in_one = rows.size == 0 || rows.begin % array.rows() + rows.size <= array.rows();
    if (!is_in_one && !is_flat()) return std::nullopt;
    return Array<T>(
        rows.size > 0 ? row(0).address(0) : array.data(), array.dtype(),
        ArrayLayout(std::array{rows.size, columns.size},
                    std::array{is_in_one ? layout.stride(1) : columns.size, layout.stride(0)}));
  }

  /// Returns an array in which this span appears at `place`, for any batch index. `matrix()` must
  /// succeed. The origin is computed as an integer, because it may lie outside the allocation.
  Array<T> placed_at(const Place& place) const {
    const Array<T> own = *matrix();
    const std::array strides{own.layout().stride(1), own.layout().stride(0)};
    const Index before = place.rows.begin * strides[0] + place.columns.begin * strides[1];
    const Index address = reinterpret_cast<Index>(own.data()) - before * element_bytes(own.dtype());
    return {reinterpret_cast<T*>(address), own.dtype(),  // NOLINT(*-no-int-to-ptr)
            ArrayLayout(std::array{place.rows.end(), place.columns.end()}, strides)};
  }

  /// Calls `function(place, done)` for each matrix in the span; `done` counts the earlier rows.
  template <class Function>
  void for_each_place(const Function& function) const {
    for (Index done = 0; done < rows.size;) {
      const Index number = rows.begin + done;
      const Range own = Range{0, array.rows()}.part(number % array.rows(), rows.size - done);
      function(Place{array.layout().batch_index(number / array.rows()), own, columns}, done);
      done += own.size;
    }
  }
};

using InputSpan = RowSpan<const void>;
using OutputSpan = RowSpan<void>;

/// Copies between spans of the same shape, with any strides and types.
template <class Target>
void copy_rows(const InputSpan& from, const OutputSpan& to) {
  if (from.rows.size == 0 || from.columns.size == 0) return;
  if (from.is_flat() && to.is_flat()) return copy_row<Target>(from.flat(), to.flat());
  for (Index row = 0; row < from.rows.size; ++row) copy_row<Target>(from.row(row), to.row(row));
}

}  // namespace tilewright::tile::detail
