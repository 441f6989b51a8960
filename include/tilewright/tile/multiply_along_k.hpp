#pragma once

#include "tilewright/tile/multiply.hpp"

// The multiply whose vectors run along K: each sum is a dot product. It reads weights stored as [N,
// K] in place, and wastes no lanes however few rows there are.

namespace tilewright::tile {
namespace detail {

/// Computes Rows × Columns dot products. The rows of `columns` are B's columns. If either operand
/// has fewer rows than the tile, its last row is repeated. It calls `prefetch(k)` at each step.
template <arch::Atom Atom, Index Rows, Index Columns, class T>
TILEWRIGHT_INLINE inline void dot_tile(const RowMajor<const f32>& a,
                                       const RowMajor<const T>& columns, const RowMajor<f32>& out,
                                       Update update, const auto& prefetch) {
  using V = typename Atom::Target::Vector;
  V sums[Rows * Columns];
  TILEWRIGHT_UNROLL
  for (V& sum : sums) sum = V::splat(0);

  for_each_in_row<V>(0, {0, a.columns()}, [&](auto lanes) TILEWRIGHT_INLINE {
    const auto read = [&](const auto& matrix, Index row) TILEWRIGHT_INLINE {
      lanes.row = std::min(row, matrix.rows() - 1);
      return lanes.read(matrix);
    };
    prefetch(lanes.column);
    // The tile's shorter side is held in registers while the longer side streams past.
    constexpr bool hold_a = Rows < Columns;
    constexpr Index shorter = std::min(Rows, Columns);
    V held[shorter];
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < shorter; ++i) held[i] = hold_a ? read(a, i) : read(columns, i);
    TILEWRIGHT_UNROLL
    for (Index j = 0; j < Rows + Columns - shorter; ++j) {
      const V passing = hold_a ? read(columns, j) : read(a, j);
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < shorter; ++i) {
        V& sum = sums[hold_a ? i * Columns + j : j * Columns + i];
        sum = Atom::step(held[i], passing, sum);
      }
    }
  });

  f32 totals[Rows * Columns];
  if constexpr (requires { V::sum_four(sums, totals); }) {
    if (Columns % 4 == 0 && update == Update::overwrite && out.rows() == Rows &&
        out.columns() == Columns) {
      TILEWRIGHT_UNROLL
      for (Index i = 0; i + 4 <= Rows * Columns; i += 4)
        V::sum_four(sums + i, out.address(i / Columns, i % Columns));
      return;
    }
  }
  arch::sum_each<Rows * Columns>(sums, totals);
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * Columns; ++i) {
    if (i / Columns >= out.rows() || i % Columns >= out.columns()) continue;
    f32* const sum = out.address(i / Columns, i % Columns);
    write_element(sum, totals[i] + (update != Update::overwrite ? read_element(sum) : 0));
  }
}

}  // namespace detail

/// sums = a × b, or sums += a × b.
template <arch::Atom Atom, class T>
void multiply(const RowMajor<const f32>& a, const ColumnMajor<const T>& b,
              const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  if (a.rows() == 0) return;
  // Short rows are not prefetched past: what follows may belong to something else.
  const Index distance = a.columns() >= 512 ? 640 : 0;
  const Index height = ceil_div(a.rows(), ceil_div(a.rows(), Atom::rows));
  with_constant<Atom::rows>(height, [&]<Index Rows>(Int<Rows>) {
    constexpr Index width = std::min(2 * Atom::vectors, Atom::rows * Atom::vectors / Rows);
    ahead.spread_over(ceil_div(b.columns(), width), 1, 1);
    Atom::Target::enter([=, &ahead]() TILEWRIGHT_INLINE {
      for (Index column = 0; column < b.columns(); column += width) {
        ahead.pause();
        const Range columns = Range{0, b.columns()}.part(column, width);
        const RowMajor<const T> own = b.slice_columns(columns).transposed();
        const auto prefetch = [&](Index k) TILEWRIGHT_INLINE {
          TILEWRIGHT_UNROLL
          for (Index i = 0; i < (Rows > 1 ? width : 0); ++i)
            detail::prefetch_stream<typename Atom::Target::Vector, detail::CacheLevel::l1>(
                own.address(std::min(i, own.rows() - 1), k), distance);
        };
        for (Index row = 0; row < a.rows(); row += Rows) {
          const Range rows = Range{0, a.rows()}.part(row, Rows);
          detail::dot_tile<Atom, Rows, width>(a.slice_rows(rows), own, sums.slice(rows, columns),
                                              update, prefetch);
        }
      }
    });
  });
}

}  // namespace tilewright::tile
