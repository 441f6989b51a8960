#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/byte_atom.hpp"
#include "tilewright/tile/quantized/byte_rows.hpp"

// The arithmetic of one run. Every multiply of bytes shares it, so that all give the same bits.

namespace tilewright::tile::detail {

/// Multiplies Depth codes from `activations(row)` by `weights(step, vector)`, where a step is one
/// part of a quad. The result replaces `dots` if Begins, and is otherwise added to them.
template <class Atom, Index Depth, bool Begins, arch::Vector V, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void multiply_run(V (&dots)[Rows][Vectors], const auto& activations,
                                           const auto& weights) {
  constexpr Index steps = Depth / 4 * Atom::Operands::parts;
  constexpr bool widens = Atom::burst != arch::detail::endless;
  constexpr Index burst = std::min(Atom::burst, steps);
  V partial[Rows][Vectors];
  auto& sums = *(widens ? &partial : &dots);
  TILEWRIGHT_UNROLL
  for (Index step = 0; step < steps; ++step) {
    V right[Vectors];
    TILEWRIGHT_UNROLL
    for (Index v = 0; v < Vectors; ++v) right[v] = weights(step, v);
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const V left = V::splat(read_element(reinterpret_cast<const f32*>(activations(row)) + step));
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) {
        V& sum = sums[row][v];
        sum = (widens || Begins) && step % burst == 0 ? Atom::product(right[v], left)
                                                      : Atom::add_product(sum, right[v], left);
      }
    }
    if (!widens || (step + 1) % burst != 0) continue;
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) {
      const V wide = Atom::widen(partial[i / Vectors][i % Vectors]);
      V& dot = dots[i / Vectors][i % Vectors];
      dot = Begins && step < burst ? wide : add_words(dot, wide);
    }
  }
}

/// The terms of one run for a vector of columns. A weight is code × scale + offset.
template <arch::Vector V>
struct ColumnTerms {
  V scale;
  V offset;
  V sum;  ///< The sum of the run's weights.
};

/// Applies the scales and offsets to one row's dot products, and adds them to `totals`.
template <Finish Kind, arch::Vector V, Index Vectors>
TILEWRIGHT_INLINE inline void finish_run(const V (&dots)[Vectors], const RunTerms& terms,
                                         const ColumnTerms<V> (&columns)[Vectors], f32* totals) {
  const V scale = V::splat(terms.scale);
  const V sum = V::splat(terms.sum);
  const V offset = V::splat(terms.offset);
  TILEWRIGHT_UNROLL
  for (Index v = 0; v < Vectors; ++v) {
    const V dot = words_to_floats(dots[v]);
    V total = V::load(totals + v * V::lanes);
    if constexpr (Kind == Finish::symmetric) {
      total = multiply_add(multiply_add(dot, scale, sum), columns[v].scale, total);
    } else if constexpr (Kind == Finish::exact) {
      total =
          add_words(total, floats_to_words(multiply_add(
                               offset, columns[v].sum, multiply_add(sum, columns[v].offset, dot))));
    } else {
      total =
          multiply_add(sum, columns[v].offset, multiply_add(dot * scale, columns[v].scale, total));
      if constexpr (Kind == Finish::general) total = multiply_add(offset, columns[v].sum, total);
    }
    total.store(totals + v * V::lanes);
  }
}

}  // namespace tilewright::tile::detail
