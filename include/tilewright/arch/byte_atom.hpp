#pragma once

#include "tilewright/arch/vector.hpp"

// Atoms that multiply signed bytes of activations by codes of weights, exactly, into i32 lanes.
//
// A lane of weights holds a quad: four consecutive codes along K, of one column. An atom has
// - `Operands`, which gives the form that the atom needs for weights and activations;
// - `product` and `add_product`, which begin and continue a partial sum;
// - `burst`, the most products in a partial sum, and `widen`, which converts one to i32 lanes;
// - `add_scaled`, which adds a partial sum times a `factor` to a scaled sum, and `to_floats`, which
//   converts that. A scaled sum whose bits are all 0 is zero;
// - optionally a `MatrixUnit`, which gives the same result for `MatrixUnit::rows` rows at once, in
//   runs of at least `MatrixUnit::shortest_run`. It has `multiply` for a run or, if it
//   `has_own_registers`, `begin` and `collect`, so that consecutive runs can overlap.

namespace tilewright::arch::detail {

/// The `burst` of an atom whose partial sums are already i32, and so never need widening.
inline constexpr Index endless = Index{1} << 30;

/// The shape of a target's register tile for bytes. Its width is a whole number of panels.
struct ByteTileShape {
  Index rows;
  Index vectors;

  /// Whether there are registers for the f32 totals too, beside the dot products.
  bool holds_totals = false;
};

/// Operands that are multiplied as bytes, without conversion.
template <class OnTarget>
struct PlainBytes {
  using Target = OnTarget;
  using Activation = i8;

  /// A quad is multiplied in this many parts, each with four bytes of activations.
  static constexpr Index parts = 1;

  /// The value that `part` subtracts from each code.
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

/// Operands for an instruction with signed weights. Codes that may exceed 127 are centred.
template <class Target, int Largest>
using SignedBytes = std::conditional_t<(Largest < 128), PlainBytes<Target>, CentredBytes<Target>>;

/// What the atoms whose partial sums are i32 have in common. Their scaled sums are f32, because a
/// conversion and a multiply-add cost no more than a multiply of words.
template <Vector V>
struct WordSums {
  static constexpr Index burst = endless;

  TILEWRIGHT_INLINE static V widen(const V& sum) { return sum; }
  TILEWRIGHT_INLINE static V factor(const V& words) { return words_to_floats(words); }
  TILEWRIGHT_INLINE static V add_scaled(const V& scaled, const V& sum, const V& factor) {
    return multiply_add(words_to_floats(sum), factor, scaled);
  }
  TILEWRIGHT_INLINE static V to_floats(const V& scaled) { return scaled; }
};

/// An atom whose instruction adds a quad's four products to an i32 lane.
template <class OnTarget, class InOperands, class Dot>
struct DotAtom : WordSums<typename Dot::V> {
  using Target = OnTarget;
  using Operands = InOperands;
  using V = typename Dot::V;

  TILEWRIGHT_INLINE static V product(const V& weights, const V& activations) {
    return Dot::add_product(V::splat(0), weights, activations);
  }
  TILEWRIGHT_INLINE static V add_product(const V& sum, const V& weights, const V& activations) {
    return Dot::add_product(sum, weights, activations);
  }
};

/// The operands of a MatrixUnit: its rows of activations, and one register tile's width of
/// 16-column panels.
struct MatrixUnitOperands {
  const std::byte* activations;
  Index row_bytes;
  const std::byte* quads;  ///< Each cache line holds one quad for each of 16 columns.
  Index panel_bytes;
  Index depth;
};

}  // namespace tilewright::arch::detail
