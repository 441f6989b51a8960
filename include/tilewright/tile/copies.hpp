#pragma once

#include "tilewright/tile/pack.hpp"

namespace tilewright::tile {

/// The copies that a main loop makes of its operands. To replace one, derive from this, declare a
/// function of the same name, and give the type to `Gemm::with`.
///
/// `from` is a Matrix, and `to` is Panels of the same shape, to be filled as `pack` fills them. The
/// functions are called only where the pipeline needs a copy, and from several threads at once.
struct Copies {
  /// Copies a strip of the broadcast operand, which is A unless the pipeline swaps the operands.
  template <class Target>
  static void strip(const auto& from, const auto& to) {
    pack<Target>(from, to);
  }

  /// Copies part of a panel of the other operand.
  template <class Target>
  static void panel(const auto& from, const auto& to) {
    pack<Target>(from, to);
  }
};

}  // namespace tilewright::tile
