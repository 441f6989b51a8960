#pragma once

#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/arch/targets.hpp"
#include "tilewright/tile/quantized/decode.hpp"

// The multiplies of a few rows, which decode in registers as the weights stream from memory.

namespace tilewright::tile::detail {

/// Up to this many rows are streamed on every target, unless the codes are compressed.
inline constexpr Index most_single_rows = 2;

/// Row limits for a multiply that decodes in registers.
struct Streaming {
  Index most_rows = most_single_rows;  ///< With more rows, staging decoded weights is faster.
  Index shared_rows = 1;  ///< Rows that share one decoding, as registers allow: 1, 2 or 4.
};

/// Compressed codes cost so much to decode that staging them adds little, and kernels for more rows
/// would take several times as long to compile.
inline constexpr Streaming compressed_streaming{1, 1};

template <class F, class Target>
inline constexpr Streaming float_streaming = [] {
  if (HasCompressedCodes<F>) return compressed_streaming;
  constexpr arch::KernelProfile profile = arch::kernel_profile(Target::Vector::lanes);
  return Streaming{profile.streamed_float_rows, profile.rows_sharing_floats};
}();

template <class F, class Atom>
inline constexpr Streaming byte_streaming = [] {
  if (HasCompressedCodes<F>) return compressed_streaming;
  using Target = typename Atom::Target;
  constexpr arch::KernelProfile profile = arch::kernel_profile(Target::Vector::lanes);
  const bool dots = Atom::burst == arch::detail::endless && Atom::Operands::parts == 1;
  if (dots && Target::byte_tile.holds_totals) return Streaming{profile.streamed_rows_with_dots, 4};
  return Target::Vector::lanes < 8 ? Streaming{} : Streaming{profile.streamed_rows_without_dots, 4};
}();

/// Returns `most_rows` of `byte_streaming` or `float_streaming` on `isa`.
template <class F>
Index most_streamed_rows(Isa isa, bool bytes) {
  Index most = 0;
  AllTargets::dispatch(isa, [&]<class Target>(Target) {
    using Atom = VectorAtom<typename Target::template ByteAtomFor<Traits<F>::largest>>;
    most = (bytes ? byte_streaming<F, Atom> : float_streaming<F, Target>).most_rows;
  });
  return most;
}

/// Count consecutive rows of A.
template <Index Count>
struct StreamedRows {
  Index first;

  Index operator[](Index i) const { return first + i; }
};

/// Calls `function(lanes, i)` for each vector in a panel of sums; i is its index in the totals.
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
      TILEWRIGHT_UNROLL
      for (Index lane = 0; lane < plane; lane += V::lanes) {
        if (lane < sums.rows() * panel_width) V::splat(0).store(own + lane);
      }
      if (update == Update::overwrite) return;
      for_each_total<V>(sums, panel, [&](const auto& lanes, Index at) TILEWRIGHT_INLINE {
        lanes.read(sums).store(own + at);
      });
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
    for_each_stream([&](Index panel, const f32* own) TILEWRIGHT_INLINE {
      for_each_total<V>(sums, panel, [&](const auto& lanes, Index at) TILEWRIGHT_INLINE {
        lanes.write(V::load(own + at), sums);
      });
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

/// Adds one group's products to `totals`. The group begins at depth k of `a`.
template <class Atom, Finish Kind, class F, arch::Vector V, Index Rows>
TILEWRIGHT_INLINE inline void add_byte_group(const Unit<F, V>& unit, Index group, const ByteRows& a,
                                             const StreamedRows<Rows>& rows, Index k, f32* totals) {
  using Operands = typename Atom::Operands;
  constexpr Index vectors = panel_width / V::lanes;
  constexpr Index run = Traits<F>::group;
  const auto activations = [&](Index i) { return a.codes(rows[i]) + k * Operands::parts; };
  const auto weights = [&](Index step, Index v) TILEWRIGHT_INLINE {
    return Operands::part(unit.quad(group * run / 4 + step / Operands::parts, v * V::lanes),
                          step % Operands::parts);
  };
  if constexpr (has_superblocks(Kind)) {
    constexpr Index groups = formats::superblock_depth / run;
    f32* const scaled = totals + byte_streaming<F, Atom>.most_rows * panel_width;
    const auto factor = [&](Index v) TILEWRIGHT_INLINE {
      return Atom::factor(unit.integer_scale(group, v * V::lanes));
    };
    const auto terms = [&](Index i) { return a.terms(rows[i]) + k / run; };
    multiply_in_superblock<Atom, Kind, run, Rows, vectors>(
        activations, terms, weights, [&](const auto& partial) TILEWRIGHT_INLINE {
          add_to_superblock<Atom, Rows, vectors>(
              [&](Index i, Index v) TILEWRIGHT_INLINE { return partial[i][v]; }, factor, scaled);
        });
    if ((group + 1) * run < unit_depth || !unit.ends_block()) return;
    finish_superblock<Atom, Kind, run, Rows, vectors>(
        [&](Index i) { return terms(i) + 1 - groups; },
        [&](Index own, Index v)
            TILEWRIGHT_INLINE { return unit.integer_offset(own, v * V::lanes); },
        [&](Index v) TILEWRIGHT_INLINE { return unit.block_scaling(v * V::lanes); }, scaled,
        totals);
  } else {
    V dots[Rows][vectors];
    multiply_run<Atom, run, true>(dots, activations, weights);
    ColumnTerms<V> columns[vectors];
    TILEWRIGHT_UNROLL
    for (Index v = 0; v < vectors; ++v) {
      const auto scaling = unit.scaling(group, v * V::lanes);
      columns[v] = {scaling.scale, weight_at<Traits<F>::byte_offset + Operands::centre>(scaling),
                    V::splat(0)};
    }
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows; ++i)
      finish_run<Kind>(dots[i], a.terms(rows[i])[k / run], columns, totals + i * panel_width);
  }
}

/// Multiplies up to `byte_streaming`'s `most_rows`. The runs of a must be the format's groups, with
/// no offsets. The result matches `multiply_bytes` bit for bit.
template <formats::Format F, class Atom, Finish Kind>
void stream_bytes(const ByteRows& a, const Encoded& weights, const RowMajor<f32>& sums,
                  Update update) {
  using V = typename Atom::Target::Vector;
  Atom::Target::enter([=]() TILEWRIGHT_INLINE {
    stream<F, V, byte_streaming<F, Atom>, has_superblocks(Kind) ? 2 : 1>(
        weights, sums, update,
        [a](const Unit<F, V>& unit, const auto& rows, Index k, f32* totals) TILEWRIGHT_INLINE {
          TILEWRIGHT_UNROLL
          for (Index group = 0; group < unit_depth / Traits<F>::group; ++group) {
            add_byte_group<Atom, Kind>(unit, group, a, rows, k + group * Traits<F>::group, totals);
          }
        });
  });
}

}  // namespace tilewright::tile::detail
