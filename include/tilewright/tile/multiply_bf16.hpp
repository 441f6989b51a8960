#pragma once

#include "tilewright/tile/multiply.hpp"
#include "tilewright/tile/pack.hpp"

// What the bf16 atoms have beside the register tile: a matrix unit, and wider weights to round.

namespace tilewright::tile::detail {

/// The matrix unit covers whole pairs of panels and whole steps, and the register tile the edges.
template <arch::Atom Atom>
void multiply_in_bulk(const RowMajor<const bf16>& a, const Panels<const bf16, 2>& b,
                      const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  using Bulk = typename Atom::Bulk;
  using Base = typename Atom::Base;
  const Range depth{0, round_down(b.rows(), Bulk::most_depth)};
  const Range columns{0, round_down(b.columns(), Bulk::columns)};
  if (a.rows() <= Base::rows || depth.size == 0 || columns.size == 0)
    return multiply<Base>(a, b, sums, update, ahead);

  ahead.spread_over(ceil_div(a.rows(), Bulk::most_rows) * columns.size / Bulk::columns, 1, 1);
  const Index tall_rows = round_down(a.rows(), Bulk::most_rows);
  for (const Range rows : {Range{0, tall_rows}, Range{tall_rows, a.rows() - tall_rows}}) {
    if (rows.size == 0) continue;
    const Bulk unit(std::min(rows.size, Bulk::most_rows));
    for (Index column = 0; column < columns.size; column += Bulk::columns) {
      for (Index row = rows.begin; row < rows.end(); row += Bulk::most_rows) {
        ahead.pause();
        unit.multiply(
            {reinterpret_cast<const std::byte*>(a.address(row, 0)), a.row_stride() * bytes_of<bf16>,
             reinterpret_cast<const std::byte*>(b.address(0, column)),
             b.column_mode().outer.stride * bytes_of<bf16>, depth.size},
            sums.address(row, column), sums.row_stride() * bytes_of<f32>,
            update != Update::overwrite);
      }
    }
  }

  const auto edge = [&](Range own_depth, Range own_columns, Update how) {
    Lookahead none;
    if (own_depth.size == 0 || own_columns.size == 0) return;
    multiply<Base>(a.slice_columns(own_depth), b.slice(own_depth, own_columns),
                   sums.slice_columns(own_columns), how, none);
  };
  edge({depth.size, b.rows() - depth.size}, columns, Update::accumulate);
  edge({0, b.rows()}, {columns.size, b.columns() - columns.size}, update);
}

/// As `multiply`. With `in_order`, each sum is one chain, whatever the number of rows.
template <arch::Atom Atom>
void multiply_bf16(const RowMajor<const bf16>& a, const Panels<const bf16, 2>& b,
                   const RowMajor<f32>& sums, Update update, bool in_order, Lookahead& ahead) {
  if constexpr (requires { typename Atom::Bulk; }) {
    in_order ? multiply<typename Atom::Base>(a, b, sums, update, ahead)
             : multiply_in_bulk<Atom>(a, b, sums, update, ahead);
  } else {
    multiply<Atom>(a, b, sums, update, ahead);
  }
}

/// For fast maths on weights that were packed in another type. They are rounded into L1.
template <arch::Atom Atom, Element T>
void multiply_bf16(const RowMajor<const bf16>& a, const Panels<const T, 1>& b,
                   const RowMajor<f32>& sums, Update update, bool in_order, Lookahead& /*ahead*/) {
  using Plain = typename Atom::Target::template AtomFor<f32, f32>::Target;
  constexpr Index width = tile_width<Atom>;
  constexpr Index deepest = 256;
  alignas(cache_line_bytes) bf16 buffer[packed_bytes<bf16, 2>(deepest, width) / bytes_of<bf16>];
  for (Index first = 0; first < b.columns(); first += width) {
    const Range columns = Range{0, b.columns()}.part(first, width);
    for (Index k = 0; k < std::max<Index>(b.rows(), 1); k += deepest) {
      const Range depth = Range{0, b.rows()}.part(k, deepest);
      const auto rounded =
          packed_panels<2>(buffer, deepest, columns.size).slice_rows({0, depth.size});
      for (Index column = 0; column < columns.size; column += panel_width) {
        const Range panel = Range{0, columns.size}.part(column, panel_width);
        pack<Plain>(Matrix<const T>(row_major(b.address(k, first + column), depth.size, panel.size,
                                              panel_width)),
                    rounded.slice_columns(panel));
      }
      Lookahead none;
      multiply_bf16<Atom>(a.slice_columns(depth), Panels<const bf16, 2>(rounded),
                          sums.slice_columns(columns), k == 0 ? update : update_for(in_order),
                          in_order, none);
    }
  }
}

}  // namespace tilewright::tile::detail
