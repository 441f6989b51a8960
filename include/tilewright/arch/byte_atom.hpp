#pragma once

#include "tilewright/arch/vector.hpp"

// Atoms that multiply signed bytes of activations by codes of weights, exactly, into i32 lanes.
//
// A lane of weights holds a quad: four consecutive codes along K, of one column. An atom has
// - `Operands`, which say in what form it wants both sides;
// - `product` and `add_product`, which begin and continue a partial sum;
// - `burst`, the products that a partial sum can take, and `widen`, which makes i32 lanes of it;
// - perhaps `MatrixUnit`, a matrix unit that does `MatrixUnit::rows` rows at once, with the same
// result,
//   in runs of at least `MatrixUnit::shortest_run`. It will `multiply` a run; or if it
//   `has_own_registers`, `begin` one before it `collect`s the last.

namespace tilewright::arch::detail {

/// The burst of an atom whose partial sums are i32 already.
inline constexpr Index endless = Index{1} << 30;

/// A target's register tile for bytes. It is whole panels wide.
struct ByteTileShape {
  Index rows;
  Index vectors;

  /// Whether there are registers for the f32 totals too, beside the dot products.
  bool holds_totals = false;
};

/// Both sides are bytes, as they come.
template <class OnTarget>
struct PlainBytes {
  using Target = OnTarget;
  using Activation = i8;

  /// A quad is multiplied in this many parts, each with four bytes of activations.
  static constexpr Index parts = 1;

  /// What `part` takes off each code.
  static constexpr int centre = 0;

  template <Vector V>
  TILEWRIGHT_INLINE static V part(const V& quad, Index /*number*/) {
    return quad;
  }
};

template <class OnTarget>
struct CentredBytes : PlainBytes<OnTarget> {
  static constexpr int centre = 128;

  template <Vector V>
  TILEWRIGHT_INLINE static V part(const V& quad, Index /*number*/) {
    return quad ^ from_bits<V>(0x80808080);
  }
};

/// For an instruction that takes the weights as signed too.
template <class Target, int Largest>
using SignedBytes = std::conditional_t<(Largest < 128), PlainBytes<Target>, CentredBytes<Target>>;

/// An instruction that adds a quad's four products to a lane.
template <class OnTarget, class InOperands, class Dot>
struct DotAtom {
  using Target = OnTarget;
  using Operands = InOperands;
  using V = typename Dot::V;

  static constexpr Index burst = endless;

  TILEWRIGHT_INLINE static V product(const V& weights, const V& activations) {
    return Dot::add_product(V::splat(0), weights, activations);
  }
  TILEWRIGHT_INLINE static V add_product(const V& sum, const V& weights, const V& activations) {
    return Dot::add_product(sum, weights, activations);
  }
  TILEWRIGHT_INLINE static V widen(const V& sum) { return sum; }
};

/// What a MatrixUnit multiplies: its rows, by as many panels of 16 columns as a register tile is
/// wide.
struct MatrixUnitOperands {
  const std::byte* activations;
  Index row_bytes;
  const std::byte* quads;  ///< Each is a line of 16 columns.
  Index panel_bytes;
  Index depth;
};

}  // namespace tilewright::arch::detail
