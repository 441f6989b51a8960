#pragma once

#include "tilewright/tile/quantized/multiply_bytes.hpp"

// The exact product with a plain matrix of i8 or u8.

namespace tilewright::tile::detail {

/// Rearranges up to 32 rows by 16 columns into quads, padded with zeros.
template <arch::Vector V>
TILEWRIGHT_INLINE inline void gather_quads(const Matrix<const u8>& b,
                                           u8 (&quads)[formats::unit_depth / 4][panel_width][4]) {
  const bool whole = b.rows() == formats::unit_depth && b.columns() == panel_width;
  if (whole && b.column_stride() == 1) {
    for (Index k = 0; k < formats::unit_depth; k += 4) {
      for (Index column = 0; column < panel_width; column += V::lanes) {
        const auto row = [&](int i) TILEWRIGHT_INLINE {
          return V::widen(b.address(k + i, 0) + column).shifted(8 * i);
        };
        arch::store_bits(row(0) | row(1) | row(2) | row(3), quads[k / 4][column]);
      }
    }
  } else if (whole && b.row_stride() == 1) {
    for (Index column = 0; column < panel_width; ++column) {
      TILEWRIGHT_UNROLL
      for (Index k = 0; k < formats::unit_depth; k += 4)
        std::memcpy(quads[k / 4][column], b.address(0, column) + k, 4);
    }
  } else {
    std::memset(quads, 0, sizeof quads);
    for (Index k = 0; k < b.rows(); ++k) {
      for (Index column = 0; column < b.columns(); ++column)
        quads[k / 4][column][k % 4] = b(k, column);
    }
  }
}

/// Stages b as one panel. Signed bytes are biased by 128, and the runs' offsets undo that.
template <class Operands>
void stage_integers(const Matrix<const u8>& b, bool is_signed, Index run,
                    BytePanel<Operands>& panel) {
  using V = typename Operands::Target::Vector;
  Operands::Target::enter([=, &panel]() TILEWRIGHT_INLINE {
    const V flip = arch::from_bits<V>(is_signed ? 0x80808080 : 0);
    for (Index k = 0; k < b.rows(); k += formats::unit_depth) {
      alignas(cache_line_bytes) u8 quads[formats::unit_depth / 4][panel_width][4];
      gather_quads<V>(b.slice_rows(Range{0, b.rows()}.part(k, formats::unit_depth)), quads);
      for (Index i = 0; i < formats::unit_depth / 4; ++i) {
        for (Index column = 0; column < panel_width; column += V::lanes) {
          panel.set_quad(k / 4 + i, column, arch::load_bits<V>(quads[i][column]) ^ flip);
        }
      }
    }
    for (Index number = 0; number * run < b.rows(); ++number) {
      std::fill_n(panel.runs[number].scale, panel_width, 1.0F);
      std::fill_n(panel.runs[number].offset, panel_width,
                  static_cast<f32>(Operands::centre - (is_signed ? 128 : 0)));
    }
  });
}

/// sums = a × b, or sums += a × b, where `sums` holds i32 bit patterns that wrap on overflow. a
/// must have the form Finish::exact, and b's depth rounded up to a whole unit.
template <class Atom>
void multiply_integers(const ByteRows& a, const Matrix<const u8>& b, bool is_signed,
                       const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  const auto stage = [&](Range depth, Range columns, BytePanel<typename Atom::Operands>& panel) {
    stage_integers(b.slice(Range{0, b.rows()}.part(depth.begin, depth.size), columns), is_signed,
                   a.form().run, panel);
  };
  multiply_bytes<Atom, Finish::exact, 0>(a, stage, sums, update, ahead);
}

}  // namespace tilewright::tile::detail
