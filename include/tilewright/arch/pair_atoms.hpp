#pragma once

#include "tilewright/arch/byte_atom.hpp"

// Byte atoms for x86 without VNNI, which adds only two neighbouring products at a time.

namespace tilewright::arch::detail {

/// Adds pairs of byte products in 16 bits, which can saturate. With small codes, Burst such sums
/// can safely be accumulated before they are widened.
template <class OnTarget, Index Burst>
struct BytePairAtom {
  using Target = OnTarget;
  using Operands = PlainBytes<Target>;
  using V = typename Target::Vector;

  static constexpr Index burst = Burst;

  TILEWRIGHT_INLINE static V product(const V& weights, const V& activations) {
    return V::byte_pairs(weights, activations);
  }
  TILEWRIGHT_INLINE static V add_product(const V& sum, const V& weights, const V& activations) {
    return sum.plus_halves(product(weights, activations));
  }
  TILEWRIGHT_INLINE static V widen(const V& sum) {
    return V::half_pairs(sum, from_bits<V>(0x00010001));
  }

  // Widening is a multiply, so it applies a factor at no cost. The scaled sums are i32.

  TILEWRIGHT_INLINE static V factor(const V& words) {
    static constexpr i8 low_half_twice[16]{0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13};
    return words.shuffled_bytes(V::repeat(low_half_twice));
  }
  TILEWRIGHT_INLINE static V add_scaled(const V& scaled, const V& sum, const V& factor) {
    return add_words(scaled, V::half_pairs(sum, factor));
  }
  TILEWRIGHT_INLINE static V to_floats(const V& scaled) { return words_to_floats(scaled); }
};

/// Widens each pair of byte products at once, for codes so large that two pairs could overflow.
template <class OnTarget>
struct SinglePairAtom : WordSums<typename OnTarget::Vector> {
  using Target = OnTarget;
  using Operands = PlainBytes<Target>;
  using V = typename Target::Vector;

  TILEWRIGHT_INLINE static V product(const V& weights, const V& activations) {
    return BytePairAtom<Target, 1>::widen(V::byte_pairs(weights, activations));
  }
  TILEWRIGHT_INLINE static V add_product(const V& sum, const V& weights, const V& activations) {
    return sum.plus_words(product(weights, activations));
  }
};

/// Operands that are both widened to 16 bits.
template <class OnTarget>
struct WidenedBytes {
  using Target = OnTarget;
  using Activation = std::int16_t;

  static constexpr Index parts = 2;
  static constexpr int centre = 0;

  template <Vector V>
  TILEWRIGHT_INLINE static V part(const V& quad, Index number) {
    static constexpr i8 spread[parts][16]{
        {0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1},
        {2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1}};
    return quad.shuffled_bytes(V::repeat(spread[number]));
  }
};

/// Multiplies in 16 bits, at half the rate, for codes so large that one pair could saturate.
template <class OnTarget>
struct HalfPairAtom : WordSums<typename OnTarget::Vector> {
  using Target = OnTarget;
  using Operands = WidenedBytes<Target>;
  using V = typename Target::Vector;

  TILEWRIGHT_INLINE static V product(const V& weights, const V& activations) {
    return V::half_pairs(weights, activations);
  }
  TILEWRIGHT_INLINE static V add_product(const V& sum, const V& weights, const V& activations) {
    return sum.plus_words(product(weights, activations));
  }
};

/// Chooses an atom that cannot saturate: Burst × 2 × Largest × -128 must not be below -32768.
template <class Target, int Largest>
using PairAtomFor =
    std::conditional_t<(Largest > 128), HalfPairAtom<Target>,
                       std::conditional_t<(Largest > 64), SinglePairAtom<Target>,
                                          BytePairAtom<Target, (Largest <= 16   ? 8
                                                                : Largest <= 32 ? 4
                                                                                : 2)>>>;

}  // namespace tilewright::arch::detail
