#pragma once

#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/tile/quantized/decode.hpp"

// How a few rows are multiplied by weights that are decoded in registers as they stream from
// memory, and that multiply for rows of floats.

namespace tilewright::tile::detail {

/// Up to this many rows are streamed on every target, unless the codes are compressed.
inline constexpr Index most_single_rows = 2;

/// Row limits for a multiply that decodes in registers.
struct Streaming {
  Index most_rows = most_single_rows;  ///< With more rows, staging decoded weights is faster.
  Index shared_rows = 1;  ///< Rows that share one decoding, as registers allow: 1, 2 or 4.
};

/// The rows that are streamed on every target. Compressed codes cost so much to decode that staging
/// them adds little, and kernels for more rows would take several times as long to compile.
template <class F>
inline constexpr Streaming single_streaming =
    HasCompressedCodes<F> ? Streaming{1, 1} : Streaming{most_single_rows, most_single_rows};

template <class F, class Target>
inline constexpr Streaming float_streaming = [] {
  if (HasCompressedCodes<F>) return single_streaming<F>;
  constexpr arch::KernelProfile profile = arch::kernel_profile(Target::Vector::lanes);
  return Streaming{profile.streamed_float_rows, profile.rows_sharing_floats};
}();

/// Count consecutive rows of A.
template <Index Count>
struct StreamedRows {
  Index first;

  Index operator[](Index i) const { return first + i; }
};

/// The totals of one panel of `sums`, in a local buffer whose rows are Stride apart.
template <arch::Vector V, Index Stride>
struct PanelTotals {
  const RowMajor<f32>& sums;
  Index panel;
  f32* totals;

  TILEWRIGHT_INLINE void start(Update update) const {
    for (Index row = 0; row < sums.rows(); ++row) {
      TILEWRIGHT_UNROLL
      for (Index lane = 0; lane < panel_width; lane += V::lanes)
        V::splat(0).store(arch::detail::opaque(totals + row * Stride) + lane);  // Not a memset.
    }
    if (update == Update::overwrite) return;
    for_each([&](const auto& lanes, f32* total)
                 TILEWRIGHT_INLINE { lanes.read(sums).store(total); });
  }

  TILEWRIGHT_INLINE void write() const {
    for_each([&](const auto& lanes, const f32* total)
                 TILEWRIGHT_INLINE { lanes.write(V::load(total), sums); });
  }

 private:
  TILEWRIGHT_INLINE void for_each(const auto& function) const {
    const Range columns = Range{0, sums.columns()}.part(panel * panel_width, panel_width);
    for (Index row = 0; row < sums.rows(); ++row) {
      for_each_in_row<V>(row, columns, [&](const auto& lanes) TILEWRIGHT_INLINE {
        function(lanes, totals + row * Stride + (lanes.column - columns.begin));
      });
    }
  }
};

/// Calls `add(unit, rows, k, totals)` for each unit and each group of rows, to add to their totals.
/// If there are two Planes, as many sums again follow the totals of `most_rows` rows. They begin as
/// zeros, and `add` must leave them so.
///
/// On some CPUs a single stream gets less memory bandwidth, and a new stream is slow to start. The
/// panels are therefore split into a few ranges of consecutive panels, which are read side by side.
/// The ranges take turns at every unit: turns of a whole super-block lose a fifth of the speed.
template <class F, arch::Vector V, Streaming Limits, Index Planes = 1, class Add>
TILEWRIGHT_INLINE inline void stream(const Encoded weights, const RowMajor<f32> sums, Update update,
                                     const Add& add) {
  constexpr Index plane = Limits.most_rows * panel_width;
  const Index prefetched_bytes = weights.streams.prefetch_bytes;
  const Index panels = weights.panels();
  const Index apart = ceil_div(panels, weights.streams.count);
  alignas(cache_line_bytes) f32 totals[arch::WeightStreams::most][Planes * plane];
  for (Index i = 0; Planes > 1 && i < weights.streams.count; ++i)
    std::fill_n(totals[i] + plane, sums.rows() * panel_width, 0.0F);
  for (Index first = 0; first < apart; ++first) {
    const auto for_each_stream = [&](const auto& function) TILEWRIGHT_INLINE {
      for (Index i = 0, panel = first; panel < panels; ++i, panel += apart)
        function(panel, totals[i]);
    };
    for_each_stream([&](Index panel, f32* own) TILEWRIGHT_INLINE {
      PanelTotals<V, panel_width>{sums, panel, own}.start(update);
    });
    for (Index k = 0; k < weights.rows(); k += unit_depth) {
      const auto add_rows = [&](const auto& rows) TILEWRIGHT_INLINE {
        for_each_stream([&](Index panel, f32* own) TILEWRIGHT_INLINE {
          const Unit<F, V> unit(weights, panel, k);
          if (prefetched_bytes > 0) unit.prefetch(prefetched_bytes);
          add(unit, rows, k, own + rows.first * panel_width);
        });
      };
      Index row = 0;
      if constexpr (Limits.shared_rows >= 4) {
        for (; sums.rows() - row >= 4; row += 4) add_rows(StreamedRows<4>{row});
        if (sums.rows() - row == 3) add_rows(StreamedRows<3>{std::exchange(row, sums.rows())});
      }
      if constexpr (Limits.shared_rows >= 2) {
        for (; sums.rows() - row >= 2; row += 2) add_rows(StreamedRows<2>{row});
      }
      for (; row < sums.rows(); ++row) add_rows(StreamedRows<1>{row});
    }
    for_each_stream([&](Index panel, f32* own) TILEWRIGHT_INLINE {
      PanelTotals<V, panel_width>{sums, panel, own}.write();
    });
  }
}

template <class Target, class F, arch::Vector V, Index Rows>
TILEWRIGHT_INLINE inline void add_float_group(const Unit<F, V>& unit, Index group,
                                              const RowMajor<const f32>& a,
                                              const StreamedRows<Rows>& rows, f32* totals) {
  constexpr Index vectors = panel_width / V::lanes;
  constexpr Index chains = std::max<Index>(4 / (Rows * vectors), 1);
  // g++ spills these sums, unless the atom fixes the instruction's form.
  constexpr bool spills = Rows == 3 && vectors > 1;
  const auto scalings = scalings_of(unit, group);
  V partial[Rows * vectors][chains];
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * vectors * chains; ++i) partial[i / chains][i % chains] = V::splat(0);
  for_each_level(unit, group, scalings,
                 [&](Index first, Index rest, std::size_t v, const V& level) TILEWRIGHT_INLINE {
                   TILEWRIGHT_UNROLL
                   for (Index i = 0; i < Rows; ++i) {
                     V& sum = partial[i * vectors + static_cast<Index>(v)][rest % chains];
                     const V left = V::splat(a(rows[i], first + rest));
                     sum = spills ? arch::FloatAtom<Target>::step(left, level, sum)
                                  : multiply_add(left, level, sum);
                   }
                 });
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * vectors; ++i) {
    TILEWRIGHT_UNROLL
    for (Index chain = 1; chain < chains; ++chain)
      partial[i][0] = partial[i][0] + partial[i][chain];
    const auto& scaling = scalings[static_cast<std::size_t>(i % vectors)];
    (V::load(totals + i * V::lanes) + after_sum(scaling, unit.with_factor(partial[i][0])))
        .store(totals + i * V::lanes);
  }
}

/// Adds a group's exact weights one at a time, as `multiply` would after `decode_floats`.
template <class F, arch::Vector V, Index Rows>
TILEWRIGHT_INLINE inline void add_float_group_in_order(const Unit<F, V>& unit, Index group,
                                                       const RowMajor<const f32>& a,
                                                       const StreamedRows<Rows>& rows,
                                                       f32* totals) {
  constexpr Index vectors = panel_width / V::lanes;
  const auto scalings = scalings_of(unit, group);
  V sums[Rows * vectors];
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * vectors; ++i) sums[i] = V::load(totals + i * V::lanes);
  for_each_level(unit, group, scalings,
                 [&](Index first, Index rest, std::size_t v, const V& level) TILEWRIGHT_INLINE {
                   const V weight = after_sum(scalings[v], unit.with_factor(level));
                   TILEWRIGHT_UNROLL
                   for (Index i = 0; i < Rows; ++i) {
                     V& sum = sums[i * vectors + static_cast<Index>(v)];
                     sum = multiply_add(V::splat(a(rows[i], first + rest)), weight, sum);
                   }
                 });
  TILEWRIGHT_UNROLL
  for (Index i = 0; i < Rows * vectors; ++i) sums[i].store(totals + i * V::lanes);
}

/// Multiplies up to `float_streaming`'s `most_rows`. Only InOrder matches `multiply` bit for bit.
template <formats::Format F, class Target, bool InOrder = false>
void stream_floats(const RowMajor<const f32>& a, const Encoded& weights, const RowMajor<f32>& sums,
                   Update update) {
  using V = typename Target::Vector;
  Target::enter([=]() TILEWRIGHT_INLINE {
    stream<F, V, float_streaming<F, Target>>(
        weights, sums, update,
        [a](const Unit<F, V>& unit, const auto& rows, Index k, f32* totals) TILEWRIGHT_INLINE {
          const RowMajor<const f32> own = a.slice_columns({k, unit_depth});
#pragma GCC unroll 1
          for (Index group = 0; group < unit_depth / Traits<F>::group; ++group) {
            if constexpr (InOrder) {
              add_float_group_in_order(unit, group, own, rows, totals);
            } else {
              add_float_group<Target>(unit, group, own, rows, totals);
            }
          }
        });
  });
}

}  // namespace tilewright::tile::detail
