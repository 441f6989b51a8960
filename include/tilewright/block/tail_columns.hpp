#pragma once

#include "tilewright/block/workload.hpp"

namespace tilewright::block::detail {

/// Decides which columns after the last whole panel of a staged B are computed as dot products.
/// These cost less than one more vector, which would be partly empty and may add a pass over A.
class TailColumns {
 public:
  TailColumns() = default;

  /// Dot products need B as [N, K], and sum in another order than the tile does.
  TailColumns(const Workload& work, const Machine& machine) {
    if (work.b.storage != Storage::columns || machine.operand != DType::f32) return;
    if (work.batch_invariant) return;
    most_ = std::min<Index>(3 * machine.lanes / 4, 6);
    least_depth_ = 32 * machine.lanes;
    // The same vectors of a later tile cost within 5% of what the dot products do.
    cheap_columns_ = machine.cpu->panels_without_tail * tile::panel_width;
  }

  /// The most that any tile has.
  Index most() const { return most_; }

  /// Returns how many of a tile's last columns are computed as dot products.
  Index count(Index columns, Index depth) const {
    const Index rest = columns % tile::panel_width;
    return columns > cheap_columns_ && rest <= most_ && depth >= least_depth_ ? rest : 0;
  }

 private:
  Index most_ = 0;
  Index least_depth_ = 0;    ///< The least depth that repays summing across lanes.
  Index cheap_columns_ = 0;  ///< A tile of up to this many columns has no tail.
};

}  // namespace tilewright::block::detail
