#pragma once

#include "tilewright/tile/lanes.hpp"

// Reductions and scans. In each, `value(lanes)` gives the elements as it does for `generate`, and
// `combine` is an associative function of two vectors. The order of combining depends only on the
// shape and the target.

namespace tilewright::tile {

/// Addition, whose lanes the targets combine faster than they can by any other function.
struct Sum {
  template <arch::Vector V>
  TILEWRIGHT_INLINE V operator()(const V& x, const V& y) const {
    return x + y;
  }
};

namespace detail {

template <arch::Vector V>
TILEWRIGHT_INLINE inline f32 combine_lanes(const V& vector, const Sum& /*combine*/) {
  return sum_lanes(vector);
}

template <arch::Vector V, class Combine>
TILEWRIGHT_INLINE inline f32 combine_lanes(V vector, const Combine& combine) {
  std::array<f32, 2 * V::lanes> twice;
  TILEWRIGHT_UNROLL
  for (Index distance = V::lanes / 2; distance > 0; distance /= 2) {
    vector.store(twice.data());
    vector.store(twice.data() + V::lanes);
    vector = combine(vector, V::load(twice.data() + distance));
  }
  vector.store(twice.data());
  return twice[0];
}

}  // namespace detail

/// Sets each element of the one column of `out` to the combination of `columns` values in its row.
/// `combine` must also be commutative.
template <class Target, class Value, class Combine>
void reduce_rows(const RowMajor<f32>& out, Index columns, const Value& value,
                 const Combine& combine, f32 identity) {
  using V = typename Target::Vector;
  Target::enter([=]() TILEWRIGHT_INLINE {
    for (Index row = 0; row < out.rows(); ++row) {
      // Two accumulators alternate to hide the latency of `combine`.
      V current = V::splat(identity);
      V other = current;
      for_each_in_row<V>(row, {0, columns}, [&](const auto& lanes) TILEWRIGHT_INLINE {
        V own = value(lanes);
        if (lanes.count < V::lanes) {
          const V count = V::splat(static_cast<f32>(Index{lanes.count}));
          own = if_less(lane_numbers<V>(), count, own, V::splat(identity));
        }
        const V combined = combine(current, own);
        current = other;
        other = combined;
      });
      out(row, 0) = detail::combine_lanes(combine(current, other), combine);
    }
  });
}

/// Combines `rows` values down each column. If `out` has that many rows, it receives the inclusive
/// scan. If it has one row, it receives only the final result.
template <class Target, class Value, class Combine>
void scan_columns(const RowMajor<f32>& out, Index rows, const Value& value, const Combine& combine,
                  f32 identity) {
  using V = typename Target::Vector;
  const auto to = row_major(out.data(), rows, out.columns(), out.rows() > 1 ? out.row_stride() : 0);
  Target::enter([=]() TILEWRIGHT_INLINE {
    for (Index row = 0; row < rows; ++row) {
      const auto before = row_major(to.address(std::max<Index>(row - 1, 0), 0), 1, to.columns(), 0);
      for_each_in_row<V>(row, {0, to.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
        lanes.write(combine(row > 0 ? lanes.read(before) : V::splat(identity), value(lanes)), to);
      });
    }
  });
}

}  // namespace tilewright::tile
