#pragma once

#include "tilewright/tile/row.hpp"
#include "tilewright/tile/vector_math.hpp"

// The online softmax: weighted sums of values, whose weights come a tile at a time.

namespace tilewright::tile::detail {

/// Returns e^x for x up to 0. Results below e^-64 become 0: they are negligible in a sum of
/// weights, and their products would be subnormal, which is a hundred times slower on some CPUs.
template <Vector V>
TILEWRIGHT_INLINE inline V softmax_weight(const V& x) {
  constexpr f32 shifter = 0x1.8p23F + 127;
  const V log2_e = V::splat(1.442695F);
  const V shifted = multiply_add(x, log2_e, V::splat(shifter));
  const V fraction = exp2_near_zero(multiply_add(x, log2_e, shifter - shifted));
  return if_less(x, V::splat(-64), V::splat(0), fraction * shifted.template shift_left<23>());
}

/// The running softmax state of some rows. Each row holds its weighted sums, then its largest score
/// so far, and then the total of its weights. Each weight is e^(score - largest score).
///
/// A score of +∞ makes the sums NaN, as it does in a plain softmax. The total is then NaN only if a
/// score was, so that the log-sum-exp is +∞.
struct SoftmaxRows {
  RowMajor<f32> state;

  Index sum_count() const { return state.columns() - 2; }
  RowMajor<f32> sums(Index row) const { return state.slice({row, 1}, {0, sum_count()}); }
  f32& largest(Index row) const { return state(row, sum_count()); }
  f32& total(Index row) const { return state(row, sum_count() + 1); }

  void clear() const {
    for (Index row = 0; row < state.rows(); ++row) {
      std::fill_n(state.address(row, 0), state.columns(), 0.0F);
      largest(row) = -infinity;
    }
  }

  /// Adds `scores` to the state, replaces them by their weights, and rescales the sums.
  template <class Target>
  void update(const RowMajor<f32>& scores) const {
    for (Index first = 0; first < state.rows(); first += most_rows) {
      const Range rows = Range{0, state.rows()}.part(first, most_rows);
      Target::enter(
          [own = SoftmaxRows{state.slice_rows(rows)}, part = scores.slice_rows(rows)]()
              TILEWRIGHT_INLINE { own.template update_few<typename Target::Vector>(part); });
    }
  }

  /// Merges the state that the same rows reached on other scores. Merging into cleared rows changes
  /// no bit.
  template <class Target>
  void merge(const SoftmaxRows& other) const {
    using V = typename Target::Vector;
    for (Index row = 0; row < state.rows(); ++row) {
      if (other.largest(row) == -infinity && !std::isnan(other.total(row))) continue;
      const f32 top = std::max(largest(row), other.largest(row));
      const auto weight = [top](f32 score) { return score == top ? 1 : std::exp(score - top); };
      const f32 own = weight(std::exchange(largest(row), top));
      const f32 theirs = weight(other.largest(row));
      total(row) = total(row) * own + other.total(row) * theirs;
      Target::enter([&]() TILEWRIGHT_INLINE {
        if (own != 1) rescale<V>(row, own);
        if (theirs != 0) add_multiple<V>(sums(row), theirs, other.sums(row));
      });
    }
  }

  /// Writes the sums divided by their totals, or 0 in a row without weights. `out` may be the sums.
  template <class Target>
  void write_means(const RowMajor<f32>& out) const {
    Target::enter([own = *this, out]() TILEWRIGHT_INLINE {
      for (Index row = 0; row < out.rows(); ++row) {
        const f32 factor = own.total(row) == 0 ? 0 : 1 / own.total(row);
        for_each_in_row<typename Target::Vector>(row, {0, out.columns()},
                                                 [&](const auto& lanes) TILEWRIGHT_INLINE {
                                                   lanes.write(lanes.read(own.state) * factor, out);
                                                 });
      }
    });
  }

 private:
  static constexpr Index most_rows = 32;

  template <Vector V>
  TILEWRIGHT_INLINE void rescale(Index row, f32 factor) const {
    const RowMajor<f32> own = sums(row);
    for_each_in_row<V>(0, {0, own.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
      lanes.write(lanes.read(own) * factor, own);
    });
  }

  /// Updates up to `most_rows` rows. Each stage covers all the rows, so their latencies overlap.
  template <Vector V>
  TILEWRIGHT_INLINE void update_few(const RowMajor<f32>& scores) const {
    const Index rows = scores.rows();
    const Index whole = round_down(scores.columns(), V::lanes);
    const Index rest = scores.columns() - whole;
    const auto last_scores = [&](Index row) TILEWRIGHT_INLINE {
      return if_less(lane_numbers<V>(), V::splat(static_cast<f32>(rest)),
                     arch::load_first<V>(scores.address(row, whole), rest), V::splat(-infinity));
    };

    f32 shifts[most_rows];
    f32 factors[most_rows];
    for (Index row = 0; row < rows; ++row) {
      V top = V::splat(largest(row));
#pragma GCC unroll 4
      for (Index column = 0; column < whole; column += V::lanes)
        top = at_least(top, V::load(scores.address(row, column)));
      if (rest > 0) top = at_least(top, last_scores(row));
      const f32 after = max_lanes(top);
      shifts[row] = after == -infinity ? 0 : after;
      factors[row] = std::exchange(largest(row), after) - shifts[row];
    }

    const RowMajor<f32> exponents = row_major(factors, 1, rows);
    for_each_in_row<V>(0, {0, rows}, [&](const auto& lanes) TILEWRIGHT_INLINE {
      lanes.write(softmax_weight(lanes.read(exponents)), exponents);
    });

    for (Index row = 0; row < rows; ++row) {
      f32* const own = scores.address(row, 0);
      const bool stays_a_number = shifts[row] == infinity && !has_nan(row, own, scores.columns());
      const V shift = V::splat(shifts[row]);
      V sum = V::splat(0);
#pragma GCC unroll 2
      for (Index column = 0; column < whole; column += V::lanes) {
        const V weight = softmax_weight(V::load(own + column) - shift);
        weight.store(own + column);
        sum = sum + weight;
      }
      if (rest > 0) {
        const V weight = softmax_weight(last_scores(row) - shift);
        arch::store_first(weight, own + whole, rest);
        sum = sum + weight;
      }
      total(row) = stays_a_number ? 1 : total(row) * factors[row] + sum_lanes(sum);
      rescale<V>(row, factors[row]);
    }
  }

  [[gnu::cold, gnu::noinline]] bool has_nan(Index row, const f32* scores, Index count) const {
    return std::isnan(total(row)) ||
           std::any_of(scores, scores + count, [](f32 score) { return std::isnan(score); });
  }
};

}  // namespace tilewright::tile::detail
