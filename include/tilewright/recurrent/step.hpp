#pragma once

#include "tilewright/tile/multiply.hpp"

namespace tilewright::recurrent::detail {

/// One token's step of one head's recurrence, on a state that stays in the caller's memory:
///
///   S = decay × S
///   S += strength × key (value - Sᵀ key)ᵀ
///   out = Sᵀ query
///
/// Unless it `corrects`, the term Sᵀ key is left out. The step is bound by memory, so each element
/// of the state comes from there once.
struct Step {
  RowMajor<const f32> query;  ///< Each of these four is one row.
  RowMajor<const f32> key;
  RowMajor<f32> value;  ///< It is overwritten.
  RowMajor<f32> out;
  f32 decay;
  f32 strength;
  bool corrects;

  /// Both states are [key size, value size], with the same axis contiguous. They may be the same.
  template <class Target>
  void run(const Matrix<const f32>& from, const Matrix<f32>& to) const {
    using V = typename Target::Vector;
    Target::enter([own = *this, from, to]() TILEWRIGHT_INLINE {
      if (has_contiguous_rows(from) && has_contiguous_rows(to))
        return own.by_keys<V>(as_row_major(from), as_row_major(to));
      own.by_values<V>(as_row_major(from.transposed()), as_row_major(to.transposed()));
    });
  }

 private:
  static constexpr Index prefetched_bytes = 4096;

  /// Calls `function(first row, Int<rows>)` for bands of rows, whose sums are independent.
  TILEWRIGHT_INLINE static void for_each_band(Index rows, const auto& function) {
    Index row = 0;
    for (; row + 4 <= rows; row += 4) function(row, Int<4>{});
    for (; row < rows; ++row) function(row, Int<1>{});
  }

  template <class L>
  TILEWRIGHT_INLINE static L in_row(L lanes, Index row) {
    lanes.row = row;
    return lanes;
  }

  /// Reads from the state, and prefetches what lies `ahead` bytes further.
  TILEWRIGHT_INLINE static auto stream(const auto& lanes, const RowMajor<const f32>& state,
                                       Index ahead) {
    tile::detail::prefetch_beyond<tile::detail::CacheLevel::l2>(
        state.address(lanes.row, lanes.column), ahead);
    return lanes.read(state);
  }

  /// The state has a row for each element of the key.
  template <class V>
  TILEWRIGHT_INLINE void by_keys(const RowMajor<const f32> from, const RowMajor<f32> to) const {
    const auto for_each_vector = [&](const auto& function) TILEWRIGHT_INLINE {
      tile::for_each_in_row<V>(0, {0, from.columns()}, function);
    };
    for_each_vector([&](const auto& lanes) TILEWRIGHT_INLINE { lanes.write(V::splat(0), out); });
    for_each_band(corrects ? from.rows() : 0,
                  [&]<Index Rows>(Index first, Int<Rows>) TILEWRIGHT_INLINE {
                    V keys[Rows];
                    TILEWRIGHT_UNROLL
                    for (Index i = 0; i < Rows; ++i) keys[i] = V::splat(key(0, first + i));
                    for_each_vector([&](const auto& lanes) TILEWRIGHT_INLINE {
                      V sum = keys[0] * stream(in_row(lanes, first), from, prefetched_bytes);
                      TILEWRIGHT_UNROLL
                      for (Index i = 1; i < Rows; ++i)
                        sum = multiply_add(
                            keys[i], stream(in_row(lanes, first + i), from, prefetched_bytes), sum);
                      lanes.write(lanes.read(out) + sum, out);
                    });
                  });
    for_each_vector([&](const auto& lanes) TILEWRIGHT_INLINE {
      lanes.write((lanes.read(value) - lanes.read(out) * decay) * strength, value);
      lanes.write(V::splat(0), out);
    });

    // A second pass finds the state in cache, and so prefetches the next head's.
    const Index ahead =
        corrects ? from.rows() * from.row_stride() * bytes_of<f32> : prefetched_bytes;
    for_each_band(from.rows(), [&]<Index Rows>(Index first, Int<Rows>) TILEWRIGHT_INLINE {
      V keys[Rows];
      V queries[Rows];
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < Rows; ++i) {
        keys[i] = V::splat(key(0, first + i));
        queries[i] = V::splat(query(0, first + i));
      }
      for_each_vector([&](const auto& lanes) TILEWRIGHT_INLINE {
        const V written = lanes.read(value);
        V sum = V::splat(0);
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < Rows; ++i) {
          const auto own = in_row(lanes, first + i);
          const V state = multiply_add(keys[i], written, stream(own, from, ahead) * decay);
          own.write(state, to);
          sum = multiply_add(queries[i], state, sum);
        }
        lanes.write(lanes.read(out) + sum, out);
      });
    });
  }

  /// The state has a row for each element of the value.
  template <class V>
  TILEWRIGHT_INLINE void by_values(const RowMajor<const f32> from, const RowMajor<f32> to) const {
    for_each_band(from.rows(), [&]<Index Rows>(Index first, Int<Rows>) TILEWRIGHT_INLINE {
      // Gives each row's dot product with `vector`, where `element(lanes, i)` is of row i.
      const auto dots = [&](const RowMajor<const f32>& vector, f32* totals,
                            const auto& element) TILEWRIGHT_INLINE {
        V sums[Rows];
        TILEWRIGHT_UNROLL
        for (V& sum : sums) sum = V::splat(0);
        tile::for_each_in_row<V>(0, {0, from.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
          const V factor = lanes.read(vector);
          TILEWRIGHT_UNROLL
          for (Index i = 0; i < Rows; ++i)
            sums[i] = multiply_add(factor, element(lanes, i), sums[i]);
        });
        arch::sum_each<Rows>(sums, totals);
      };
      f32 known[Rows]{};
      if (corrects) {
        dots(key, known, [&](const auto& lanes, Index i) TILEWRIGHT_INLINE {
          return in_row(lanes, first + i).read(from);
        });
      }
      V written[Rows];
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < Rows; ++i)
        written[i] = V::splat((value(0, first + i) - known[i] * decay) * strength);
      dots(query, out.address(0, first), [&](const auto& lanes, Index i) TILEWRIGHT_INLINE {
        const auto own = in_row(lanes, first + i);
        const V state =
            multiply_add(lanes.read(key), written[i], stream(own, from, prefetched_bytes) * decay);
        own.write(state, to);
        return state;
      });
    });
  }
};

}  // namespace tilewright::recurrent::detail
