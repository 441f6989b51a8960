#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/byte_atom.hpp"
#include "tilewright/arch/isa.hpp"
#include "tilewright/arch/neon/vector.hpp"

namespace tilewright::arch {

namespace detail {

/// Emulates the dot product of signed bytes with widening multiplies.
struct NeonWideningDot {
  using V = NeonVector;

  static V add_product(const V& sum, const V& weights, const V& activations) {
    const int8x16_t left = vreinterpretq_s8_f32(weights.raw);
    const int8x16_t right = vreinterpretq_s8_f32(activations.raw);
    const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)));
    return add_words(sum, V::of(vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(left, right)))));
  }
};

}  // namespace detail

/// Advanced SIMD, which every AArch64 CPU has.
struct Neon {
  using Vector = NeonVector;

  template <class A, class B>
  using AtomFor = FloatAtom<Neon>;

  template <int Largest>
  using ByteAtomFor =
      detail::DotAtom<Neon, detail::SignedBytes<Neon, Largest>, detail::NeonWideningDot>;

  static constexpr Isa isa = Isa::neon;
  static constexpr Index tile_rows = 6;
  static constexpr Index tile_vectors = 4;
  static constexpr Index tile_steps = 1;
  static constexpr detail::ByteTileShape byte_tile{4, 4};

  static bool available() { return true; }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
