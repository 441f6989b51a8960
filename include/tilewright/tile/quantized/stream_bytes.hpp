#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/tile/quantized/stream.hpp"

// The multiplies of a few rows of bytes, which decode the weights in registers. They match
// `multiply_bytes` bit for bit. The runs of A must be the format's groups, with no offsets.

namespace tilewright::tile::detail {

/// With more rows than this, staging decoded weights is faster.
template <class F, class Atom>
inline constexpr Index most_streamed_byte_rows = [] {
  using Target = typename Atom::Target;
  constexpr arch::KernelProfile profile = arch::kernel_profile(Target::Vector::lanes);
  if (HasCompressedCodes<F>) return single_streaming<F>.most_rows;
  const bool dots = Atom::burst == arch::detail::endless && Atom::Operands::parts == 1;
  if (dots && Target::byte_tile.holds_totals) return profile.streamed_rows_with_dots;
  return Target::Vector::lanes < 8 ? most_single_rows : profile.streamed_rows_without_dots;
}();

/// Returns the most rows of bytes, or of floats, that are streamed on `isa`.
template <class F>
Index most_streamed_rows(Isa isa, bool bytes) {
  Index most = 0;
  AllTargets::dispatch(isa, [&]<class Target>(Target) {
    using Atom = typename Target::template ByteAtomFor<Traits<F>::largest>;
    most = bytes ? most_streamed_byte_rows<F, Atom> : float_streaming<F, Target>.most_rows;
  });
  return most;
}

/// Adds the products of the units at depth k, of one panel or two, to a register tile's totals. A
/// super-block's scaled sums are Plane floats after those.
template <class Atom, Finish Kind, Index Panels, Index Plane, class F, arch::Vector V, Index Rows>
TILEWRIGHT_INLINE inline void add_byte_units(const Unit<F, V>& first, const Unit<F, V>& second,
                                             const ByteRows& a, const StreamedRows<Rows>& rows,
                                             Index k, f32* totals) {
  using Operands = typename Atom::Operands;
  constexpr Index width = Panels * panel_width;
  constexpr Index vectors = width / V::lanes;
  constexpr Index run = Traits<F>::group;
  const auto unit = [&](Index v) -> const Unit<F, V>& {
    return v * V::lanes < panel_width ? first : second;
  };
  const auto column = [](Index v) { return v * V::lanes % panel_width; };

  const std::byte* codes[Rows];
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows; ++i) {
    codes[i] = a.codes(rows[i]) + k * Operands::parts;
    if constexpr (Rows > most_single_rows) codes[i] = arch::detail::opaque(codes[i]);
  }
  TILEWRIGHT_UNROLL
  for (Index group = 0; group < unit_depth / run; ++group) {
    const auto activations = [&](Index i) { return codes[i] + group * run * Operands::parts; };
    const auto terms = [&](Index i) { return a.terms(rows[i]) + k / run + group; };
    const auto weights = [&](Index step, Index v) TILEWRIGHT_INLINE {
      return Operands::part(unit(v).quad(group * run / 4 + step / Operands::parts, column(v)),
                            step % Operands::parts);
    };
    if constexpr (has_superblocks(Kind)) {
      const auto factor = [&](Index v) TILEWRIGHT_INLINE {
        return Atom::factor(unit(v).integer_scale(group, column(v)));
      };
      multiply_in_superblock<Atom, Kind, run, Rows, vectors>(
          activations, terms, weights, [&](const auto& partial) TILEWRIGHT_INLINE {
            add_to_superblock<Atom, Rows, vectors>([&](Index i, Index v)
                                                       TILEWRIGHT_INLINE { return partial[i][v]; },
                                                   factor, totals + Plane);
          });
    } else {
      V dots[Rows][vectors];
      multiply_run<Atom, run, true>(dots, activations, weights);
      ColumnTerms<V> columns[vectors];
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < vectors; ++v) {
        const auto scaling = unit(v).scaling(group, column(v));
        columns[v] = {scaling.scale, weight_at<Traits<F>::byte_offset + Operands::centre>(scaling),
                      V::splat(0)};
      }
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < Rows; ++i)
        finish_run<Kind>(dots[i], *terms(i), columns, totals + i * width);
    }
  }
  if constexpr (has_superblocks(Kind)) {
    if (!unit(0).ends_block()) return;
    finish_superblock<Atom, Kind, run, Rows, vectors>(
        [&](Index i) {
          return a.terms(rows[i]) + (k + unit_depth - formats::superblock_depth) / run;
        },
        [&](Index group, Index v)
            TILEWRIGHT_INLINE { return unit(v).integer_offset(group, column(v)); },
        [&](Index v) TILEWRIGHT_INLINE { return unit(v).block_scaling(column(v)); }, totals + Plane,
        totals);
  }
}

/// The multiply for `single_streaming`'s rows, which memory bounds, in any number of streams.
template <formats::Format F, class Atom, Finish Kind>
void stream_single_bytes(const ByteRows& a, const Encoded& weights, const RowMajor<f32>& sums,
                         Update update) {
  using V = typename Atom::Target::Vector;
  Atom::Target::enter([=]() TILEWRIGHT_INLINE {
    stream<F, V, single_streaming<F>, has_superblocks(Kind) ? 2 : 1>(
        weights, sums, update,
        [a](const Unit<F, V>& unit, const auto& rows, Index k, f32* totals) TILEWRIGHT_INLINE {
          add_byte_units<Atom, Kind, 1, single_streaming<F>.most_rows * panel_width>(
              unit, unit, a, rows, k, totals);
        });
  });
}

/// The multiply for more rows, which arithmetic bounds. Its register tile is at least two vectors
/// wide, so that each broadcast of A serves twice. The tiles of rows take turns at a short stretch
/// of K, which stays in L1 while they share out the prefetching of the next.
template <formats::Format F, class Atom, Finish Kind>
class StreamedByteTiles {
  using V = typename Atom::Target::Vector;

 public:
  static constexpr Index panels = ceil_div(2 * V::lanes, panel_width);

  static void multiply(const ByteRows& a, const Encoded& weights, const RowMajor<f32>& sums,
                       Update update) {
    Atom::Target::enter([=]() TILEWRIGHT_INLINE {
      alignas(cache_line_bytes) f32 totals[(has_superblocks(Kind) ? 2 : 1) * plane];
      if constexpr (has_superblocks(Kind)) std::fill_n(totals + plane, a.rows() * width, 0.0F);
      // Panels that are far apart make long streams.
      const Index apart = ceil_div(weights.panels(), panels);
      for (Index first = 0; first < apart; ++first) {
        // A tile that lacks a second panel repeats its first.
        const Index last = first + apart < weights.panels() ? first + apart : first;
        const PanelTotals<V, width> own[]{{sums, first, totals},
                                          {sums, last, totals + width - panel_width}};
        for (Index i = 0; i < panels; ++i) own[i].start(update);
        for (Index k = 0; k < weights.rows(); k += stretch)
          add_stretch(a, weights, first, last, Range{0, weights.rows()}.part(k, stretch), totals);
        for (Index i = 0; i < panels; ++i) own[i].write();
      }
    });
  }

 private:
  static constexpr Index width = panels * panel_width;
  static constexpr Index plane = most_streamed_byte_rows<F, Atom> * width;
  static constexpr Index tallest = 4;
  static constexpr Index stretch = 256;

  TILEWRIGHT_INLINE static void add_stretch(const ByteRows& a, const Encoded& weights, Index first,
                                            Index last, Range depth, f32* totals) {
    constexpr Index share = Unit<F, V>::share;
    const Index tiles = std::max<Index>(ceil_div(a.rows(), tallest), 1);
    const Index pace = share / tiles;
    Index distance = std::max(weights.streams.prefetch_bytes, stretch / unit_depth * share);
    const auto add = [&]<Index Rows>(const StreamedRows<Rows>& rows) TILEWRIGHT_INLINE {
      for (Index k = depth.begin; k < depth.end(); k += unit_depth, distance += pace - share) {
        const Unit<F, V> one(weights, first, k);
        const Unit<F, V> other(weights, last, k);
        one.prefetch(distance);
        if constexpr (panels > 1) other.prefetch(distance);
        add_byte_units<Atom, Kind, panels, plane>(one, other, a, rows, k,
                                                  totals + rows.first * width);
      }
      distance += depth.size / unit_depth * share;
    };
    // The last two tiles share their rows, so that neither has only one.
    Index row = 0;
    for (; a.rows() - row >= tallest && a.rows() - row != tallest + 1; row += tallest)
      add(StreamedRows<tallest>{row});
    if (a.rows() - row >= 3) add(StreamedRows<3>{std::exchange(row, row + 3)});
    if (a.rows() - row == 2) add(StreamedRows<2>{row});
    if (a.rows() == 1) add(StreamedRows<1>{0});
  }
};

/// Multiplies up to `most_streamed_byte_rows`.
template <formats::Format F, class Atom, Finish Kind>
void stream_bytes(const ByteRows& a, const Encoded& weights, const RowMajor<f32>& sums,
                  Update update) {
  if constexpr (most_single_rows < most_streamed_byte_rows<F, Atom>) {
    using Tiles = StreamedByteTiles<F, Atom, Kind>;
    // If a tile reads as many streams as the CPU wants, its plainer loop suits single rows too.
    if (a.rows() > most_single_rows || weights.streams.count == Tiles::panels)
      return Tiles::multiply(a, weights, sums, update);
  }
  stream_single_bytes<F, Atom, Kind>(a, weights, sums, update);
}

}  // namespace tilewright::tile::detail
