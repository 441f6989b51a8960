#pragma once

#include "tilewright/tile/pack.hpp"

namespace tilewright::tile {

/// The copies that a main loop makes of its operands. To replace one, derive from this, declare a
/// function of the same name, and give the type to `Gemm::with`.
///
/// `from` is a Matrix and `to` is Panels of its shape, which are to be filled as `pack` fills them.
/// A copy is made only where the pipeline wants one, and on several threads at once.
struct Copies {
  /// A strip of the operand whose elements are broadcast: A, unless the pipeline swaps them.
  template <class Target>
  static void strip(const auto& from, const auto& to) {
    pack<Target>(from, to);
  }

  /// A part of a panel of the other operand.
  template <class Target>
  static void panel(const auto& from, const auto& to) {
    pack<Target>(from, to);
  }
};

}  // namespace tilewright::tile
