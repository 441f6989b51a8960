#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/isa.hpp"
#include "tilewright/arch/portable/vector.hpp"

namespace tilewright::arch {

/// Any CPU. This is also the pattern for a target: every other one has these members.
struct Portable {
  using Vector = PortableVector;

  /// The atom that multiplies operands stored as A and B.
  template <class A, class B>
  using AtomFor = FloatAtom<Portable>;

  static constexpr Isa isa = Isa::portable;

  /// The register tile of sums: rows of A by vectors of B's columns.
  static constexpr Index tile_rows = 4;
  static constexpr Index tile_vectors = 2;

  /// Steps along K in one turn of its loop: 1, 2, 4 or 8. Small tiles need more, to hide the loop.
  static constexpr Index tile_steps = 1;

  static bool available() { return true; }

  /// Runs generic code, compiled for this target as one function.
  template <class Function>
  [[gnu::flatten, gnu::noinline]] static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
