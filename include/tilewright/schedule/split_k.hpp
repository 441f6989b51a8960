#pragma once

#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule {

/// Every block is cut along K into the same number of pieces, for different workers. With Parts 0,
/// that is the number which fills the workers best, and there are at most 8 slots to a worker.
template <class Order = AnySwizzle, Index Parts = 0>
struct SplitK {
  static_assert(Parts >= 0, "SplitK's number of parts must be positive, or 0 to let it choose.");

  static constexpr std::string_view name = "split_k";
  static constexpr auto swizzle = Order::value;
  static constexpr bool splits_k = true;

  static constexpr Outline outline(const Grid& grid) {
    const Index shares = grid.blocks() * parts(grid);
    return {shares, shares > grid.blocks() ? shares : 0};
  }

  static constexpr std::optional<WorkItem> item(const Grid& grid, Index share, Index position) {
    if (position > 0) return std::nullopt;
    const Index count = parts(grid);
    const Index piece = share % count;
    return grid.block(share / count)
        .split(even_part(grid.k_steps, count, piece), {share - piece, count}, piece);
  }

 private:
  static constexpr Index parts(const Grid& grid) {
    if (Parts > 0) return std::min(Parts, grid.k_steps);
    const auto steps_of_busiest = [&](Index count) {
      return ceil_div(grid.blocks() * count, grid.workers) * ceil_div(grid.k_steps, count);
    };
    Index best = 1;
    for (Index waves = 1; waves <= 8; ++waves) {
      const Index count = std::clamp<Index>(waves * grid.workers / grid.blocks(), 1, grid.k_steps);
      // More pieces must gain 3% to repay their sums, unless they are still deep: then they are
      // nearly free, and let a fast worker take more than a slow one.
      const bool deep = grid.workers > 1 && grid.k_steps >= 4 * count;
      const Index allowed = (deep ? 32 : 31) * steps_of_busiest(best);
      if (32 * steps_of_busiest(count) <= allowed) best = count;
    }
    return best;
  }
};

}  // namespace tilewright::schedule
