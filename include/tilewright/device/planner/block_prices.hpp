#pragma once

#include <numeric>
#include <vector>

#include "tilewright/device/planner/makespan.hpp"
#include "tilewright/kernel/worker_memory.hpp"
#include "tilewright/tile/panels.hpp"

// The estimates that a launch derives from pricing a tile program's body.

namespace tilewright::detail {

/// Cuts rows, or else columns, into a number of blocks that the workers can share equally, as far
/// as each axis allows.
inline Tiling balanced(Tiling tiling, Index workers) {
  const auto cut = [&](Axis& axis, Index multiple) {
    const Index blocks = tiling.grid(workers).blocks();
    if (axis.least <= 0 || blocks == 0) return;
    const Index own = ceil_div(axis.size, axis.step());
    const Index wanted = round_up(own, workers / std::gcd(workers, blocks / own));
    const Index count = axis.size / wanted >= axis.least ? wanted : own;
    const Index even = std::max(ceil_div(axis.size, count), std::min(axis.least, axis.size));
    axis.block = std::min(axis.step(), round_up(even, multiple));
  };
  cut(tiling.rows, 1);
  cut(tiling.columns, tile::panel_width);
  return tiling;
}

/// The cycles that one worker would take for each block of a grid.
class BlockPrices {
 public:
  BlockPrices(const schedule::Grid& grid, const arch::Prices& prices)
      : grid_(grid), prices_(&prices), cycles_(static_cast<std::size_t>(grid.blocks())) {}

  void add(const schedule::WorkItem& item, const kernel::detail::Tally& tally, Index state_bytes) {
    nth(cycles_, number_of(item)) += tally.cycles;
    total_ += tally.cycles;
    product_cycles_ += tally.product_cycles;
    products_ += tally.products;
    can_split_ = can_split_ && tally.combines && grid_.k_steps > 1;
    state_bytes_ = std::max(state_bytes_, state_bytes);
  }

  double total() const { return total_; }

  /// Whether the body combines the pieces of every block.
  bool can_split() const { return can_split_; }

  /// Estimates a schedule's time. A piece of a block costs in proportion to its number of steps.
  double cycles(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid) const {
    return makespan(schedule, grid, *prices_, [&](const schedule::WorkItem& item) {
      return nth(cycles_, number_of(item)) * real(item.k_steps.size) / real(grid.k_steps) +
             (item.slots.size > 0 ? prices_->per_program_piece + real(state_bytes_) : 0);
    });
  }

  /// Estimates the time if one thread calls the body, and all the workers share each product.
  double cycles_sharing_products(Index workers) const {
    if (products_ == 0) return std::numeric_limits<double>::infinity();
    return total_ - product_cycles_ + product_cycles_ / real(workers) +
           prices_->handover * products_;
  }

 private:
  Index number_of(const schedule::WorkItem& item) const {
    return (item.batch * grid_.rows + item.row) * grid_.columns + item.column;
  }

  schedule::Grid grid_;
  const arch::Prices* prices_;
  std::vector<double> cycles_;
  double total_ = 0;
  double product_cycles_ = 0;
  double products_ = 0;
  Index state_bytes_ = 0;
  bool can_split_ = true;
};

}  // namespace tilewright::detail
