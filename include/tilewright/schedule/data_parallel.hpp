#pragma once

#include "tilewright/schedule/schedule.hpp"
#include "tilewright/schedule/swizzle.hpp"

namespace tilewright::schedule {

/// Each block is computed whole by one worker.
template <class Order = Swizzle<1>>
struct DataParallel {
  RuntimeSwizzle swizzle = Order::value;

  Status check() const { return swizzle.check(); }

  constexpr Index size(const Grid& grid) const { return grid.batches * grid.rows * grid.columns; }

  constexpr WorkItem item(const Grid& grid, Index number) const {
    const Index blocks = grid.rows * grid.columns;
    const BlockCoordinate block = swizzle(number % blocks, grid.rows, grid.columns);
    return {number / blocks, block.row, block.column, {0, grid.k_steps}};
  }
};

}  // namespace tilewright::schedule
