#pragma once

#include "tilewright/tile/quantized/decode.hpp"

// The multiplies of one or two rows, which decode in registers as the weights stream from memory.

namespace tilewright::tile::detail {

inline constexpr Index most_streamed_rows = 2;

/// Calls `function(lanes, i)` for each vector of each row of a panel of sums, whose totals begin at
/// i.
template <arch::Vector V, class Function>
TILEWRIGHT_INLINE inline void for_each_total(const RowMajor<f32>& sums, Index panel,
                                             const Function& function) {
  const Range columns = Range{0, sums.columns()}.part(panel * panel_width, panel_width);
  for (Index row = 0; row < sums.rows(); ++row) {
    for_each_in_row<V>(row, columns, [&](const auto& lanes) TILEWRIGHT_INLINE {
      function(lanes, row * panel_width + lanes.column - columns.begin);
    });
  }
}

/// Calls `add(unit, row, k, totals)` for each unit and row, to add to that row's line of totals.
///
/// Memory delivers less to a single stream, and is slow to pick up a new one. So the panels are
/// dealt into a few runs of neighbours, which are read side by side.
template <class F, arch::Vector V, class Add>
TILEWRIGHT_INLINE inline void stream(const Encoded weights, const RowMajor<f32> sums, Update update,
                                     const Add& add) {
  constexpr Index streams = 4;
  constexpr Index prefetched_bytes = 1024;
  const Index panels = weights.panels();
  const Index apart = ceil_div(panels, streams);
  for (Index first = 0; first < apart; ++first) {
    alignas(cache_line_bytes) f32 totals[streams][most_streamed_rows * panel_width];
    for (Index i = 0, panel = first; panel < panels; ++i, panel += apart) {
      TILEWRIGHT_UNROLL
      for (Index lane = 0; lane < most_streamed_rows * panel_width; lane += V::lanes)
        V::splat(0).store(&totals[i][lane]);
      if (update == Update::overwrite) continue;
      for_each_total<V>(sums, panel, [&](const auto& lanes, Index at) TILEWRIGHT_INLINE {
        lanes.read(sums).store(&totals[i][at]);
      });
    }
    for (Index k = 0; k < weights.rows(); k += unit_depth) {
      for (Index row = 0; row < sums.rows(); ++row) {
        for (Index i = 0, panel = first; panel < panels; ++i, panel += apart) {
          const Unit<F, V> unit(weights, panel, k);
          unit.prefetch(prefetched_bytes);
          add(unit, row, k, &totals[i][row * panel_width]);
        }
      }
    }
    for (Index i = 0, panel = first; panel < panels; ++i, panel += apart) {
      for_each_total<V>(sums, panel, [&](const auto& lanes, Index at) TILEWRIGHT_INLINE {
        lanes.write(V::load(&totals[i][at]), sums);
      });
    }
  }
}

/// It sums in another order than `multiply` does.
template <formats::Format F, class Target>
void stream_floats(const RowMajor<const f32>& a, const Encoded& weights, const RowMajor<f32>& sums,
                   Update update) {
  using V = typename Target::Vector;
  constexpr std::size_t vectors = panel_width / V::lanes;
  constexpr Index chains = vectors > 2 ? 1 : 4 / vectors;
  Target::enter([=]() TILEWRIGHT_INLINE {
    stream<F, V>(weights, sums, update,
                 [a](const Unit<F, V>& unit, Index row, Index k, f32* totals) TILEWRIGHT_INLINE {
#pragma GCC unroll 1
                   for (Index group = 0; group < unit_depth / Traits<F>::group; ++group) {
                     const auto scalings = scalings_of(unit, group);
                     V partial[vectors][chains];
                     TILEWRIGHT_UNROLL
                     for (std::size_t i = 0; i < vectors * chains; ++i)
                       partial[i / chains][i % chains] = V::splat(0);
                     for_each_level(unit, group, scalings,
                                    [&](Index first, Index rest, std::size_t v, const V& level)
                                        TILEWRIGHT_INLINE {
                                          V& sum = partial[v][rest % chains];
                                          sum = multiply_add(V::splat(a(row, k + first + rest)),
                                                             level, sum);
                                        });
                     TILEWRIGHT_UNROLL
                     for (std::size_t v = 0; v < vectors; ++v) {
                       TILEWRIGHT_UNROLL
                       for (Index i = 1; i < chains; ++i)
                         partial[v][0] = partial[v][0] + partial[v][i];
                       (V::load(totals + v * V::lanes) +
                        after_sum(scalings[v], unit.with_factor(partial[v][0])))
                           .store(totals + v * V::lanes);
                     }
                   }
                 });
  });
}

/// a's runs are the format's groups, and it has no offsets. The bits are those of `multiply_bytes`.
template <formats::Format F, class Atom, Finish Kind>
void stream_bytes(const ByteRows& a, const Encoded& weights, const RowMajor<f32>& sums,
                  Update update) {
  using Operands = typename Atom::Operands;
  using V = typename Atom::Target::Vector;
  constexpr Index vectors = panel_width / V::lanes;
  constexpr Index run = Traits<F>::group;
  Atom::Target::enter([=]() TILEWRIGHT_INLINE {
    stream<F, V>(weights, sums, update,
                 [a](const Unit<F, V>& unit, Index row, Index k, f32* totals) TILEWRIGHT_INLINE {
                   TILEWRIGHT_UNROLL
                   for (Index group = 0; group < unit_depth / run; ++group) {
                     V dots[1][vectors];
                     multiply_run<Atom, run, true>(
                         dots, a.codes(row) + (k + group * run) * Operands::parts, 0,
                         [&](Index step, Index v) TILEWRIGHT_INLINE {
                           return Operands::part(
                               unit.quad(group * run / 4 + step / Operands::parts, v * V::lanes),
                               step % Operands::parts);
                         });
                     ColumnTerms<V> columns[vectors];
                     TILEWRIGHT_UNROLL
                     for (Index v = 0; v < vectors; ++v) {
                       const auto scaling = unit.scaling(group, v * V::lanes);
                       columns[v] = {scaling.scale,
                                     weight_at<Traits<F>::byte_offset + Operands::centre>(scaling),
                                     V::splat(0)};
                     }
                     finish_run<Kind>(dots[0], a.terms(row)[k / run + group], columns, totals);
                   }
                 });
  });
}

}  // namespace tilewright::tile::detail
