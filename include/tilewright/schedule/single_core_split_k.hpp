#pragma once

#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule {

/// A worker takes a run of up to Span blocks, along the rows, and does one K step of them all
/// before the next, so that the step's panel of A stays in its cache. No swizzle applies.
template <Index Span = 8>
struct SingleCoreSplitK {
  static_assert(Span >= 1, "SingleCoreSplitK must span at least one block.");

  static constexpr std::string_view name = "single_core_split_k";
  static constexpr bool keeps_a = true;

  static constexpr Outline outline(const Grid& grid) {
    return {.shares = runs(grid),
            .own_slots = grid.k_steps > 1 ? ceil_div(grid.blocks(), runs(grid)) : 0};
  }

  static constexpr std::optional<WorkItem> item(const Grid& grid, Index share, Index position) {
    const Range run = even_part(grid.blocks(), runs(grid), share);
    const Index step = position / run.size;
    if (step >= grid.k_steps) return std::nullopt;

    const Index own = position % run.size;
    const Index row = (run.begin + own) / grid.columns;
    return WorkItem{row / grid.rows, row % grid.rows, (run.begin + own) % grid.columns, {}}.carried(
        {step, 1}, own);
  }

 private:
  /// Returns the fewest runs of at most Span blocks, rounded up so that workers get equally many.
  static constexpr Index runs(const Grid& grid) {
    return std::min(round_up(ceil_div(grid.blocks(), Span), grid.workers), grid.blocks());
  }
};

}  // namespace tilewright::schedule
