#pragma once

#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule {

/// A worker takes up to Span blocks that lie side by side, and does one K step of them all before
/// the next, so that the step's panel of A stays in its cache. No swizzle applies.
template <Index Span = 8>
struct SingleCoreSplitK {
  static_assert(Span >= 1, "SingleCoreSplitK must span at least one block.");

  static constexpr std::string_view name = "single_core_split_k";
  static constexpr bool keeps_a = true;

  static constexpr Outline outline(const Grid& grid) {
    const Index runs = runs_in_a_row(grid);
    return {.shares = grid.batches * grid.rows * runs,
            .own_slots = grid.k_steps > 1 ? ceil_div(grid.columns, runs) : 0};
  }

  static constexpr std::optional<WorkItem> item(const Grid& grid, Index share, Index position) {
    const Index runs = runs_in_a_row(grid);
    const Range columns = even_part(grid.columns, runs, share % runs);
    const Index step = position / columns.size;
    if (step >= grid.k_steps) return std::nullopt;

    const Index row = share / runs;
    const Index own = position % columns.size;
    return WorkItem{row / grid.rows, row % grid.rows, columns.begin + own, {}}.carried({step, 1},
                                                                                       own);
  }

 private:
  /// The fewest that respect Span, rounded up so that the workers get the same number.
  static constexpr Index runs_in_a_row(const Grid& grid) {
    const Index rows = grid.batches * grid.rows;
    const Index shares = round_up(rows * ceil_div(grid.columns, Span), grid.workers);
    return std::min(ceil_div(shares, rows), grid.columns);
  }
};

}  // namespace tilewright::schedule
