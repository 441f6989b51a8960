#pragma once

#include <numeric>
#include <vector>

#include "tilewright/block/quantized_source.hpp"
#include "tilewright/device/planner/planner.hpp"
#include "tilewright/kernel/worker_memory.hpp"
#include "tilewright/runtime/context.hpp"

// What a launch of a tile program decides, and the cost model that it decides by.

namespace tilewright {

/// How a tile program runs. Nothing here changes its result by more than rounding, but
/// `activations`.
struct LaunchOptions {
  Context context{};

  /// The name of one of the launch's schedules. It is borrowed.
  std::string_view schedule = "auto";

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};

  /// What floats become in products with quantised weights.
  ActivationFormat activations = ActivationFormat::automatic;

  /// What a trace calls it: letters, digits and underscores. The trace gives the tiling's sizes and
  /// batches, unless these others are given.
  std::string_view name = "tile_program";
  std::optional<GemmShape> shape{};
  std::optional<Index> matrices{};
};

/// What a launch has decided, and what it has learnt by asking the body.
struct LaunchPlan {
  Tiling tiling;  ///< With the blocks that were chosen.
  std::string_view schedule{};
  int workers = 0;

  /// Whether one thread calls the body, and all the workers share each of its products.
  bool shares_products = false;

  Index workspace_bytes = 0;
  double operations = 0;  ///< Twice the multiply-adds of its products and solves.
  double bytes = 0;       ///< Of the weights that it reads, each once, and of what it stores.
};

namespace detail {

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
  explicit BlockPrices(const schedule::Grid& grid)
      : grid_(grid), cycles_(static_cast<std::size_t>(grid.blocks())) {}

  void add(const schedule::WorkItem& item, const kernel::detail::Tally& tally, Index state_bytes) {
    nth(cycles_, number_of(item)) += tally.cycles;
    total_ += tally.cycles;
    product_cycles_ += tally.product_cycles;
    products_ += tally.products;
    can_split_ = can_split_ && tally.combines && grid_.k_steps > 1;
    state_bytes_ = state_bytes;
  }

  double total() const { return total_; }

  /// Whether the body combines the pieces of every block.
  bool can_split() const { return can_split_; }

  /// Those of the busiest worker. Cores differ in pace, so its last share ends a little late.
  double cycles(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid) const {
    constexpr double straggling = 0.03;
    const double piece = 60000 + real(state_bytes_);  // To begin it, and to merge its state.
    std::vector<double> workers(static_cast<std::size_t>(grid.workers));
    for (Index share = 0, shares = schedule.outline(grid).shares; share < shares; ++share) {
      const double pace = 1 + (share + grid.workers >= shares ? straggling : 0);
      double& own = share < grid.workers ? nth(workers, share) : *std::ranges::min_element(workers);
      schedule::for_each_item(schedule, grid, share, [&](const schedule::WorkItem& item) {
        own += pace * nth(cycles_, number_of(item)) * real(item.k_steps.size) / real(grid.k_steps) +
               (item.slots.size > 0 ? piece : 0);
      });
    }
    return std::ranges::max(workers);
  }

  /// If one thread calls the body, and hands each product to all the workers.
  double cycles_sharing_products(Index workers) const {
    constexpr double handover = 6000;
    if (products_ == 0) return std::numeric_limits<double>::infinity();
    return total_ - product_cycles_ + product_cycles_ / real(workers) + handover * products_;
  }

 private:
  Index number_of(const schedule::WorkItem& item) const {
    return (item.batch * grid_.rows + item.row) * grid_.columns + item.column;
  }

  schedule::Grid grid_;
  std::vector<double> cycles_;
  double total_ = 0;
  double product_cycles_ = 0;
  double products_ = 0;
  Index state_bytes_ = 0;
  bool can_split_ = true;
};

}  // namespace detail
}  // namespace tilewright
