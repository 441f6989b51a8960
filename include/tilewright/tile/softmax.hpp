#pragma once

#include "tilewright/tile/row.hpp"
#include "tilewright/tile/vector_math.hpp"

// The online softmax: weighted sums of values, whose weights come a tile at a time.

namespace tilewright::tile::detail {

/// e^x for x up to 0. Below e^-64 it is 0: no sum of weights would notice, and their products
/// would be subnormal, which is a hundred times slower on some CPUs.
template <Vector V>
TILEWRIGHT_INLINE inline V softmax_weight(const V& x) {
  constexpr f32 shifter = 0x1.8p23F + 127;
  const V log2_e = V::splat(1.442695F);
  const V shifted = multiply_add(x, log2_e, V::splat(shifter));
  const V fraction = exp2_near_zero(multiply_add(x, log2_e, shifter - shifted));
  return if_less(x, V::splat(-64), V::splat(0), fraction * shifted.template shift_left<23>());
}

/// Rows that have seen some of their keys. Each weight is e^(score - the row's maximum).
struct RunningRows {
  RowMajor<f32> values;  ///< Their weighted sums.
  f32* maxima;
  f32* totals;  ///< Of the weights.

  RunningRows slice(Range rows) const {
    return {values.slice_rows(rows), maxima + rows.begin, totals + rows.begin};
  }

  void clear() const {
    for (Index row = 0; row < values.rows(); ++row)
      std::fill_n(values.address(row, 0), values.columns(), 0.0F);
    std::fill_n(maxima, values.rows(), -infinity);
    std::fill_n(totals, values.rows(), 0.0F);
  }

  /// Counts a score that stands for `total` weights into a row. Returns the factor for its values,
  /// which the caller adds.
  template <class Target>
  f32 count(Index row, f32 score, f32 total) const {
    if (score == -infinity && total == total) return 0;  // NOLINT(misc-redundant-expression)
    if (score > maxima[row]) {
      const f32 factor = std::exp(std::exchange(maxima[row], score) - score);
      totals[row] *= factor;
      Target::enter([&]() TILEWRIGHT_INLINE { rescale<typename Target::Vector>(row, factor); });
    }
    const f32 weight = std::exp(score - maxima[row]);
    totals[row] += weight * total;
    return weight;
  }

  /// Adds what the same rows have made of other keys.
  template <class Target>
  void absorb(const RunningRows& other) const {
    for (Index row = 0; row < values.rows(); ++row) {
      const f32 weight = count<Target>(row, other.maxima[row], other.totals[row]);
      if (weight == 0) continue;
      Target::enter([&]() TILEWRIGHT_INLINE {
        add_multiple<typename Target::Vector>(values.slice_rows({row, 1}), weight,
                                              other.values.slice_rows({row, 1}));
      });
    }
  }

  /// Writes a row's mean, which is zero if it has no weights.
  template <class Target>
  void write_mean(Index row, const OutputRow& out) const {
    out.write<Target>({0, values.columns()}, values.address(row, 0),
                      totals[row] == 0 ? 0 : 1 / totals[row]);
  }

  f32 log_sum_exp(Index row) const { return maxima[row] + std::log(totals[row]); }

  template <Vector V>
  TILEWRIGHT_INLINE void rescale(Index row, f32 factor) const {
    const RowMajor<f32> own = values;
    for_each_in_row<V>(row, {0, own.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
      lanes.write(lanes.read(own) * factor, own);
    });
  }
};

inline constexpr Index most_softmax_rows = 32;

/// Turns scores into weights, and rescales the rows for their new maxima. Each row of scores is
/// padded to whole vectors with -∞.
template <class Target>
void weigh_scores(const RowMajor<f32>& scores, const RunningRows& running) {
  using V = typename Target::Vector;
  Target::enter([=]() TILEWRIGHT_INLINE {
    const Index rows = scores.rows();
    const Index columns = scores.columns();
    f32 shifts[most_softmax_rows];
    f32 factors[most_softmax_rows];
    for (Index row = 0; row < rows; ++row) {
      V largest = V::splat(running.maxima[row]);
#pragma GCC unroll 4
      for (Index column = 0; column < columns; column += V::lanes)
        largest = at_least(largest, V::load(scores.address(row, column)));
      shifts[row] = max_lanes(largest);
    }

    for_each_in_row<V>(0, {0, rows}, [&](const auto& lanes) TILEWRIGHT_INLINE {
      const V largest = lanes.read(row_major(shifts, 1, rows));
      const V shift = if_equal(largest, V::splat(-infinity), V::splat(0), largest);
      const auto maxima = row_major(running.maxima, 1, rows);
      lanes.write(softmax_weight(lanes.read(maxima) - shift), row_major(factors, 1, rows));
      lanes.write(largest, maxima);
      lanes.write(shift, row_major(shifts, 1, rows));
    });

    for (Index row = 0; row < rows; ++row) {
      f32* const own = scores.address(row, 0);
      const V shift = V::splat(shifts[row]);
      V total = V::splat(0);
#pragma GCC unroll 2
      for (Index column = 0; column < columns; column += V::lanes) {
        const V weight = softmax_weight(V::load(own + column) - shift);
        weight.store(own + column);
        total = total + weight;
      }
      running.totals[row] = running.totals[row] * factors[row] + sum_lanes(total);
      running.rescale<V>(row, factors[row]);
    }
  });
}

}  // namespace tilewright::tile::detail
