#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/avx2/vector.hpp"
#include "tilewright/arch/isa.hpp"
#include "tilewright/arch/pair_atoms.hpp"

namespace tilewright::arch {

/// AVX2 with FMA and F16C: Haswell, Zen and later.
struct Avx2 {
  using Vector = Avx2Vector;

  template <class A, class B>
  using AtomFor = FloatAtom<Avx2>;

  template <int Largest>
  using ByteAtomFor = detail::PairAtomFor<Avx2, Largest>;

  static constexpr Isa isa = Isa::avx2;
  static constexpr Index tile_rows = 6;
  static constexpr Index tile_vectors = 2;
  static constexpr Index tile_steps = 8;
  static constexpr detail::ByteTileShape byte_tile{4, 2};

  /// F16C is not tested: Intel and AMD both had it before AVX2, and clang cannot query it here.
  static bool available() {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_AVX2 static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
