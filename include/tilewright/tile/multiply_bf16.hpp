#pragma once

#include "tilewright/tile/multiply.hpp"
#include "tilewright/tile/pack.hpp"

// Multiplies in bf16 that use a matrix unit, or that first round weights of another type.

namespace tilewright::tile::detail {

/// Fewer rows are memory-bound, and the register tile reads more streams at once than the unit.
inline constexpr Index fewest_matrix_unit_rows = 4;

/// Multiplies on a configured `unit`. M and N must each be whole tiles or a single partial one, and
/// K whole steps or a single partial one.
template <bool KeepsA, class MatrixUnit>
[[gnu::flatten]] void sweep_on_matrix_unit(const MatrixUnit& unit, const RowMajor<const bf16> a,
                                           const Panels<const bf16, 2> b, const RowMajor<f32> sums,
                                           Update update, Lookahead& ahead) {
  for (Index row = 0; row < a.rows(); row += MatrixUnit::most_rows) {
    for (Index column = 0; column < b.columns(); column += MatrixUnit::most_columns) {
      unit.start(sums.address(row, column), sums.row_stride(), update == Update::overwrite);
      const auto panels = b.slice_columns({column, MatrixUnit::most_columns});
      for (Index k = 0; k < b.rows();) {
        ahead.pause();
        for (const Index end = std::min(k + ahead.interval(), b.rows()); k < end;
             k += MatrixUnit::most_depth) {
          unit.template step<KeepsA>(a.address(row, k), a.row_stride(), panels.address(k, 0),
                                     b.column_mode().outer.stride);
        }
      }
      unit.finish(sums.address(row, column), sums.row_stride());
    }
  }
}

/// Splits M, N and K into whole tiles and a remainder, and configures the unit for each part.
template <class MatrixUnit>
void multiply_on_matrix_unit(const RowMajor<const bf16>& a, const Panels<const bf16, 2>& b,
                             const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  const auto for_body_and_edge = [](Index size, Index tile, const auto& function) {
    const Index body = round_down(size, tile);
    for (const Range part : {Range{0, body}, Range{body, size - body}}) {
      if (part.size > 0) function(part, std::min(part.size, tile));
    }
  };
  ahead.spread_over(
      ceil_div(a.rows(), MatrixUnit::most_rows) * ceil_div(b.columns(), MatrixUnit::most_columns),
      b.rows(), MatrixUnit::most_depth);
  const bool keeps_a = b.columns() > MatrixUnit::most_columns || a.rows() <= MatrixUnit::most_rows;
  for_body_and_edge(b.rows(), MatrixUnit::most_depth, [&](Range depth, Index step) {
    for_body_and_edge(a.rows(), MatrixUnit::most_rows, [&](Range rows, Index height) {
      for_body_and_edge(b.columns(), MatrixUnit::most_columns, [&](Range columns, Index width) {
        (keeps_a ? sweep_on_matrix_unit<true, MatrixUnit>
                 : sweep_on_matrix_unit<false, MatrixUnit>)(MatrixUnit(height, width,
                                                                       round_up(step, 2)),
                                                            a.slice(rows, depth),
                                                            b.slice(depth, columns),
                                                            sums.slice(rows, columns),
                                                            depth.begin == 0 ? update
                                                                             : Update::accumulate,
                                                            ahead);
      });
    });
  });
}

/// Selects the vector or matrix unit on a target that has both. They round differently. The matrix
/// unit's result also depends on how K is split, except at multiples of `matrix_unit_depth`.
enum class Bf16Unit : std::uint8_t { fastest, vectors, matrix };

inline constexpr Index matrix_unit_depth = 32;

/// If a row's result must not depend on the number of rows, the choice of unit must not either.
constexpr Bf16Unit unit_for(bool in_order) {
  return in_order ? Bf16Unit::matrix : Bf16Unit::fastest;
}

/// Like `multiply`, but uses the atom's matrix unit if it has one and `unit` selects it.
template <arch::Atom Atom>
void multiply_bf16(const RowMajor<const bf16>& a, const Panels<const bf16, 2>& b,
                   const RowMajor<f32>& sums, Update update, Bf16Unit unit, Lookahead& ahead) {
  if constexpr (arch::HasMatrixUnit<Atom>) {
    static_assert(Atom::MatrixUnit::most_depth == matrix_unit_depth);
    const bool on_matrix_unit =
        unit == Bf16Unit::fastest ? a.rows() >= fewest_matrix_unit_rows : unit == Bf16Unit::matrix;
    if (on_matrix_unit && b.rows() > 0) {
      multiply_on_matrix_unit<typename Atom::MatrixUnit>(a, b, sums, update, ahead);
    } else {
      multiply<typename Atom::Base>(a, b, sums, update, ahead);
    }
  } else {
    multiply<Atom>(a, b, sums, update, ahead);
  }
}

/// This overload is for fast maths. It rounds weights packed in another type into a buffer in L1.
template <arch::Atom Atom, Element T>
void multiply_bf16(const RowMajor<const bf16>& a, const Panels<const T, 1>& b,
                   const RowMajor<f32>& sums, Update update, Bf16Unit unit, Lookahead& /*ahead*/) {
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
        pack<typename Atom::Target>(Matrix<const T>(row_major(b.address(k, first + column),
                                                              depth.size, panel.size, panel_width)),
                                    rounded.slice_columns(panel));
      }
      Lookahead none;
      multiply_bf16<Atom>(a.slice_columns(depth), Panels<const bf16, 2>(rounded),
                          sums.slice_columns(columns),
                          k == 0 ? update : update_for(unit != Bf16Unit::fastest), unit, none);
    }
  }
}

}  // namespace tilewright::tile::detail
