#pragma once

#include "tilewright/tile/multiply.hpp"

// The multiply whose vectors run along K: each sum is a dot product. It reads weights stored as
// [N, K] where they lie, which pays when too few rows would share the cost of transposing them.

namespace tilewright::tile {
namespace detail {

/// Rows × Target::dot_columns sums. `columns` has B's columns as its rows, and may have fewer.
template <class Target, Index Rows, class T>
TILEWRIGHT_INLINE inline void dot_tile(const RowMajor<const f32>& a,
                                       const RowMajor<const T>& columns, const RowMajor<f32>& out,
                                       Update update, Lookahead& ahead) {
  using V = typename Target::Vector;
  constexpr Index width = Target::dot_columns;
  V sums[Rows][width];
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * width; ++i) sums[i / width][i % width] = V::splat(0);

  for_each_in_row<V>(0, a.columns(), [&](auto lanes) TILEWRIGHT_INLINE {
    ahead.advance(V::lanes);
    V left[Rows];
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      lanes.row = row;
      left[row] = lanes.read(a);
    }
    TILEWRIGHT_UNROLL
    for (Index column = 0; column < width; ++column) {
      lanes.row = std::min(column, columns.rows() - 1);  // Past the edge, repeat the last one.
      const V right = lanes.read(columns);
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        sums[row][column] = multiply_add(left[row], right, sums[row][column]);
      }
    }
  });

  f32 totals[Rows][width];
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * width; ++i)
    totals[i / width][i % width] = sum_lanes(sums[i / width][i % width]);
  for (Index row = 0; row < Rows; ++row) {
    for (Index column = 0; column < columns.rows(); ++column) {
      f32* sum = out.address(row, column);
      write_element(sum,
                    totals[row][column] + (update == Update::accumulate ? read_element(sum) : 0));
    }
  }
}

}  // namespace detail

/// sums = a × b, or sums += a × b.
template <arch::Atom Atom, class T>
void multiply(const RowMajor<const f32>& a, const ColumnMajor<const T>& b,
              const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  using Target = typename Atom::Target;
  ahead.spread_over(ceil_div(a.rows(), Target::dot_rows) *
                    ceil_div(b.columns(), Target::dot_columns) * b.rows());

  for (Index column = 0; column < b.columns(); column += Target::dot_columns) {
    const Range columns = Range{0, b.columns()}.part(column, Target::dot_columns);
    detail::for_each_row_group<Target::dot_rows>(a.rows(), [&]<Index Rows>(Index row, Int<Rows>) {
      Target::enter([left = a.slice_rows({row, Rows}),
                     right = b.slice_columns(columns).transposed(),
                     out = sums.slice({row, Rows}, columns), update, &ahead]() TILEWRIGHT_INLINE {
        detail::dot_tile<Target, Rows>(left, right, out, update, ahead);
      });
    });
  }
}

}  // namespace tilewright::tile
