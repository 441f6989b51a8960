#pragma once

#include <concepts>
#include <cstddef>

#include "tilewright/core/layout.hpp"

namespace tilewright {

/// A pointer and a layout. It owns nothing and checks nothing.
///
/// A view of a nested mode must begin where a group does, or else end within that group.
template <class T, class TensorLayout>
class Tensor {
 public:
  using Value = T;

  constexpr Tensor() = default;
  constexpr Tensor(T* data, const TensorLayout& layout) : data_(data), layout_(layout) {}

  template <class U, std::convertible_to<TensorLayout> OtherLayout>
  constexpr Tensor(const Tensor<U, OtherLayout>& other) requires std::convertible_to<U*, T*>
      : data_(other.data()), layout_(other.layout()) {}

  constexpr T* data() const { return data_; }
  constexpr const TensorLayout& layout() const { return layout_; }

  template <std::size_t Axis>
  constexpr auto extent() const {
    return layout_.template mode<Axis>().extent;
  }

  constexpr T* address(auto... coordinates) const { return data_ + layout_(coordinates...); }
  constexpr T& operator()(auto... coordinates) const { return *address(coordinates...); }

  // The remaining members are for tensors of rank 2.

  constexpr auto row_mode() const { return layout_.template mode<0>(); }
  constexpr auto column_mode() const { return layout_.template mode<1>(); }
  constexpr Index rows() const { return extent<0>(); }
  constexpr Index columns() const { return extent<1>(); }
  constexpr Index row_stride() const { return row_mode().stride; }
  constexpr Index column_stride() const { return column_mode().stride; }

  constexpr auto slice(Range rows, Range columns) const {
    return view(address(rows.begin, columns.begin), row_mode().resized(rows.size),
                column_mode().resized(columns.size));
  }
  constexpr auto slice_rows(Range rows) const { return slice(rows, {0, columns()}); }
  constexpr auto slice_columns(Range columns) const { return slice({0, rows()}, columns); }

  /// Returns tile (row, column) of a grid of height×width tiles, clipped to the matrix.
  constexpr auto tile(Index height, Index width, Index row, Index column) const {
    return slice(Range{0, rows()}.part(row * height, height),
                 Range{0, columns()}.part(column * width, width));
  }

  /// Returns a tile with a compile-time shape. It must lie entirely inside the matrix.
  template <Index Height, Index Width>
  constexpr auto tile(Index row, Index column) const {
    return view(address(row * Height, column * Width), row_mode().resized(Int<Height>{}),
                column_mode().resized(Int<Width>{}));
  }

  constexpr auto transposed() const { return view(data_, column_mode(), row_mode()); }

 private:
  template <class... Modes>
  static constexpr Tensor<T, Layout<Modes...>> view(T* data, Modes... modes) {
    return {data, Layout<Modes...>(modes...)};
  }

  T* data_ = nullptr;
  TensorLayout layout_{};
};

template <class T, class... Modes>
constexpr Tensor<T, Layout<Modes...>> tensor(T* data, Modes... modes) {
  return {data, Layout<Modes...>(modes...)};
}

/// A matrix with any strides.
template <class T>
using Matrix = Tensor<T, Layout<Mode<>, Mode<>>>;

/// A matrix whose rows are contiguous.
template <class T>
using RowMajor = Tensor<T, Layout<Mode<>, Mode<Index, Int<1>>>>;

/// A matrix whose columns are contiguous.
template <class T>
using ColumnMajor = Tensor<T, Layout<Mode<Index, Int<1>>, Mode<>>>;

template <class T>
constexpr RowMajor<T> row_major(T* data, Index rows, Index columns, Index row_stride) {
  return tensor(data, mode(rows, row_stride), mode(columns, Int<1>{}));
}

template <class T>
constexpr RowMajor<T> row_major(T* data, Index rows, Index columns) {
  return row_major(data, rows, columns, columns);
}

template <class T>
constexpr ColumnMajor<T> column_major(T* data, Index rows, Index columns) {
  return tensor(data, mode(rows, Int<1>{}), mode(columns, rows));
}

template <class T>
constexpr bool has_contiguous_rows(const Matrix<T>& matrix) {
  return matrix.column_stride() == 1 || matrix.columns() <= 1;
}

/// Requires `has_contiguous_rows(matrix)`.
template <class T>
constexpr RowMajor<T> as_row_major(const Matrix<T>& matrix) {
  return row_major(matrix.data(), matrix.rows(), matrix.columns(), matrix.row_stride());
}

}  // namespace tilewright
