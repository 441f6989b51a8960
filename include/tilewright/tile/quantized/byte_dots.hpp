#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/byte_atom.hpp"
#include "tilewright/tile/quantized/byte_rows.hpp"

// The arithmetic of one run. Every multiply of bytes shares it, so that all give the same bits.

namespace tilewright::tile::detail {

/// The steps in Depth codes, where a step is one part of a quad.
template <class Atom, Index Depth>
inline constexpr Index steps_in = Depth / 4 * Atom::Operands::parts;

/// Multiplies Steps steps from `first` on, of `activations(row)` by `weights(step, vector)`. The
/// partial sums replace `sums` if Begins, and are otherwise added to them.
template <class Atom, Index Steps, bool Begins, arch::Vector V, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void multiply_burst(V (&sums)[Rows][Vectors], Index first,
                                             const auto& activations, const auto& weights) {
  TILEWRIGHT_UNROLL
  for (Index step = first; step < first + Steps; ++step) {
    V right[Vectors];
    TILEWRIGHT_UNROLL
    for (Index v = 0; v < Vectors; ++v) right[v] = weights(step, v);
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const V left = V::splat(read_element(reinterpret_cast<const f32*>(activations(row)) + step));
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) {
        V& sum = sums[row][v];
        sum = Begins && step == first ? Atom::product(right[v], left)
                                      : Atom::add_product(sum, right[v], left);
      }
    }
  }
}

/// Calls `use(partial sums, first step)` for each burst of Depth codes.
template <class Atom, Index Depth, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void for_each_burst(const auto& activations, const auto& weights,
                                             const auto& use) {
  constexpr Index burst = std::min(Atom::burst, steps_in<Atom, Depth>);
  TILEWRIGHT_UNROLL
  for (Index first = 0; first < steps_in<Atom, Depth>; first += burst) {
    typename Atom::V partial[Rows][Vectors];
    multiply_burst<Atom, burst, true>(partial, first, activations, weights);
    use(partial, first);
  }
}

/// Computes the i32 dot products of Depth codes. They replace `dots` if Begins, and are otherwise
/// added to them.
template <class Atom, Index Depth, bool Begins, arch::Vector V, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void multiply_run(V (&dots)[Rows][Vectors], const auto& activations,
                                           const auto& weights) {
  if constexpr (Atom::burst == arch::detail::endless) {
    multiply_burst<Atom, steps_in<Atom, Depth>, Begins>(dots, 0, activations, weights);
  } else {
    for_each_burst<Atom, Depth, Rows, Vectors>(
        activations, weights, [&](const auto& partial, Index first) TILEWRIGHT_INLINE {
          TILEWRIGHT_UNROLL
          for (Index i = 0; i < Rows * Vectors; ++i) {
            const V wide = Atom::widen(partial[i / Vectors][i % Vectors]);
            V& dot = dots[i / Vectors][i % Vectors];
            dot = Begins && first == 0 ? wide : add_words(dot, wide);
          }
        });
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

/// Adds `partial(row, vector)`, times `factor(vector)`, to the scaled sums of its super-block.
template <class Atom, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void add_to_superblock(const auto& partial, const auto& factor,
                                                f32* scaled) {
  using V = typename Atom::V;
  TILEWRIGHT_UNROLL
  for (Index v = 0; v < Vectors; ++v) {
    const V own = factor(v);
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      f32* const sum = scaled + (row * Vectors + v) * V::lanes;
      Atom::add_scaled(V::load(sum), partial(row, v), own).store(sum);
    }
  }
}

/// Multiplies one run of a super-block, and calls `use` with each of its partial sums. `terms(row)`
/// points to the run's terms.
template <class Atom, Finish Kind, Index Run, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void multiply_in_superblock(const auto& activations, const auto& terms,
                                                     const auto& weights, const auto& use) {
  using V = typename Atom::V;
  if constexpr (Kind == Finish::centred_superblock) {
    V partial[Rows][Vectors];
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i)
      partial[i / Vectors][i % Vectors] = V::splat(terms(i / Vectors)->start());
    multiply_burst<Atom, steps_in<Atom, Run>, false>(partial, 0, activations, weights);
    use(partial);
  } else {
    for_each_burst<Atom, Run, Rows, Vectors>(activations, weights,
                                             [&](const auto& partial, Index /*first*/)
                                                 TILEWRIGHT_INLINE { use(partial); });
  }
}

/// Adds a super-block to `totals`, and clears its scaled sums. `terms(row)` points to its first
/// run's terms. `offset(run, vector)` and `block(vector)` give the weights' terms.
template <class Atom, Finish Kind, Index Run, Index Rows, Index Vectors>
TILEWRIGHT_INLINE inline void finish_superblock(const auto& terms, const auto& offset,
                                                const auto& block, f32* scaled, f32* totals) {
  using V = typename Atom::V;
  V shifts[Rows][Vectors];
  if constexpr (Kind == Finish::superblock) {
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) shifts[i / Vectors][i % Vectors] = V::splat(0);
#pragma GCC unroll 2
    for (Index run = 0; run < formats::superblock_depth / Run; ++run) {
      V offsets[Vectors];
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) offsets[v] = offset(run, v);
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        const V sum = V::splat(terms(row)[run].sum);
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < Vectors; ++v) {
          shifts[row][v] =
              arch::FloatAtom<typename Atom::Target>::step(sum, offsets[v], shifts[row][v]);
        }
      }
    }
  }
  TILEWRIGHT_UNROLL
  for (Index v = 0; v < Vectors; ++v) {
    const auto own = block(v);
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const Index at = (row * Vectors + v) * V::lanes;
      V total = V::load(totals + at);
      if constexpr (Kind == Finish::superblock)
        total = multiply_add(shifts[row][v], own.offset, total);
      multiply_add(Atom::to_floats(V::load(scaled + at)) * terms(row)->scale, own.scale, total)
          .store(totals + at);
      V::splat(0).store(scaled + at);
    }
  }
}

}  // namespace tilewright::tile::detail
