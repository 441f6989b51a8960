#pragma once

#include "tilewright/arch/amx/unit.hpp"
#include "tilewright/arch/avx512/target.hpp"

namespace tilewright::arch {

namespace detail {

/// Each AMX atom uses the tiles as its MatrixUnit, and falls back on Base where they are slow.
struct AmxBf16Atom : Avx512Bf16Atom {
  using Base = Avx512Bf16Atom;
  using MatrixUnit = AmxBf16Unit;

  static constexpr Isa isa = Isa::amx;
};

struct AmxByteAtom : Avx512Vnni::ByteAtomFor<255> {
  using Base = Avx512Vnni::ByteAtomFor<255>;
  using MatrixUnit = AmxByteUnit;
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
