#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/byte_atom.hpp"
#include "tilewright/arch/isa.hpp"
#include "tilewright/arch/portable/vector.hpp"

namespace tilewright::arch {

struct Portable;

namespace detail {

/// Emulates the dot product of bytes with 16-bit multiplies, which even the oldest SIMD has.
struct PortableDot {
  using V = PortableVector;
  using Halves = std::int16_t __attribute__((vector_size(16)));
  using UnsignedHalves = std::uint16_t __attribute__((vector_size(16)));

  static V add_product(const V& sum, const V& weights, const V& activations) {
    const auto left = std::bit_cast<UnsignedHalves>(weights.raw);
    const auto right = std::bit_cast<UnsignedHalves>(activations.raw);
    const auto high = [](UnsignedHalves x) {
      return std::bit_cast<UnsignedHalves>(std::bit_cast<Halves>(x) >> 8);
    };
    const auto pair_sums = [](UnsignedHalves x) {
      const auto words = std::bit_cast<V::Words>(x);
      return (std::bit_cast<V::Integers>(words << 16) >> 16) +
             (std::bit_cast<V::Integers>(words) >> 16);
    };
    const V::Integers sums =
        pair_sums((left & 0xff) * high(right << 8)) + pair_sums((left >> 8) * high(right));
    return add_words(sum, V{std::bit_cast<V::Floats>(sums)});
  }
};

}  // namespace detail

/// The target for any CPU. It is also the model for a new target, which needs the same members.
struct Portable {
  using Vector = PortableVector;

  /// The atom that multiplies operands stored as A and B.
  template <class A, class B>
  using AtomFor = FloatAtom<Portable>;

  /// The atom that multiplies signed bytes by codes from 0 to Largest.
  template <int Largest>
  using ByteAtomFor = detail::DotAtom<Portable, detail::PlainBytes<Portable>, detail::PortableDot>;

  static constexpr Isa isa = Isa::portable;

  /// The register tile of sums: rows of A by vectors of B's columns.
  static constexpr Index tile_rows = 4;
  static constexpr Index tile_vectors = 2;

  /// The unroll factor along K: 1, 2, 4 or 8. Small tiles need more, to hide the loop's overhead.
  static constexpr Index tile_steps = 1;

  static constexpr detail::ByteTileShape byte_tile{4, 4};

  static bool available() { return true; }

  /// Runs generic code, compiled for this target as one function.
  template <class Function>
  [[gnu::flatten, gnu::noinline]] static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
