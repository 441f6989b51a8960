#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/isa.hpp"
#include "tilewright/arch/neon/vector.hpp"

namespace tilewright::arch {

/// Advanced SIMD, which every AArch64 CPU has.
struct Neon {
  using Vector = NeonVector;

  template <class A, class B>
  using AtomFor = FloatAtom<Neon>;

  static constexpr Isa isa = Isa::neon;
  static constexpr Index tile_rows = 6;
  static constexpr Index tile_vectors = 4;
  static constexpr Index tile_steps = 1;

  static bool available() { return true; }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
