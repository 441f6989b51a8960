#pragma once

#include "tilewright/arch/amx/unit.hpp"
#include "tilewright/arch/avx512/target.hpp"

namespace tilewright::arch {

namespace detail {

/// The tiles do what they can cover, and the Base atom the rest.
struct AmxBf16Atom : Avx512Bf16Atom {
  using Base = Avx512Bf16Atom;
  using Bulk = AmxUnit<bf16>;

  static constexpr Isa isa = Isa::amx;
};

struct AmxByteAtom : Avx512Vnni::ByteAtomFor<255> {
  using Base = Avx512Vnni::ByteAtomFor<255>;

  class Bulk {
   public:
    static constexpr Index rows = AmxUnit<i8>::tile_rows;

    /// Over a shorter one, storing the sums would stall the tiles for longer than they multiply. A
    /// last run is read to the end of its step, where the activations must be zeros.
    static constexpr Index shortest_run = AmxUnit<i8>::most_depth;

    void multiply(const BulkOperands& operands, V (&sums)[rows][2]) const {
      unit_.multiply(operands, sums, sizeof sums[0], false);
    }

   private:
    AmxUnit<i8> unit_{rows};
  };
};

}  // namespace detail

/// AMX's int8 and bf16 tiles, beside AVX-512: Sapphire Rapids and later.
struct Amx : Avx512Bf16 {
  template <class A, class B>
  using AtomFor = std::conditional_t<std::same_as<A, bf16> && std::same_as<B, bf16>,
                                     detail::AmxBf16Atom, FloatAtom<Avx512>>;

  template <int Largest>
  using ByteAtomFor = detail::AmxByteAtom;

  static constexpr Isa isa = Isa::amx;

  static bool available() { return Avx512Bf16::available() && detail::AmxInstructions::enable(); }
};

}  // namespace tilewright::arch
