#pragma once

#include "tilewright/core/status.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright {

/// One axis of a launch's work, and how it is cut.
struct Axis {
  Index size = 1;

  /// The size of a block, or of a step along the depth. The last may be shorter. 0 leaves the axis
  /// whole.
  Index block = 0;

  /// If it is positive, the launch may choose smaller blocks, down to this size, to give the
  /// workers equal shares. Blocks of columns are then multiples of 16. The depth ignores it.
  Index least = 0;

  constexpr Index step() const { return block > 0 ? block : std::max<Index>(size, 1); }
  constexpr Range range(Range steps) const {
    return Range{0, size}.part(steps.begin * step(), steps.size * step());
  }
};

/// The work of a launch. Batches and blocks of rows and columns are independent of one another. The
/// depth is the axis along which a block is reduced, or carries a state.
struct Tiling {
  Index batches = 1;
  Axis rows{};
  Axis columns{};
  Axis depth{};

  Status check() const {
    constexpr Index most = Index{1} << 40;
    auto blocks = static_cast<double>(batches);
    for (const Axis& axis : {Axis{batches}, rows, columns, depth}) {
      if (std::min(axis.size, axis.block) < 0 || std::max(axis.size, axis.block) > most) {
        return invalid_value("the tiling has a size of ", axis.size, " in blocks of ", axis.block,
                             "; each must be from 0 to 2^40");
      }
      blocks *= static_cast<double>(ceil_div(axis.size, axis.step()));
    }
    if (blocks <= most) return {};
    return invalid_value("the tiling has more than 2^40 steps; its blocks must be larger");
  }

  constexpr schedule::Grid grid(Index workers) const {
    return {batches, ceil_div(rows.size, rows.step()), ceil_div(columns.size, columns.step()),
            std::max<Index>(ceil_div(depth.size, depth.step()), 1), workers};
  }
};

/// What one call of a body is to do: one block, and all or a piece of its depth.
struct Item {
  Index batch;
  Range rows;
  Range columns;
  Range depth;

  /// Whether the worker's state already holds the depth before this piece.
  bool continues;

  /// Whether this is its block's first piece, and whether it is the last. A whole block is both.
  bool is_first;
  bool is_last;

  /// Converts a schedule's item to ranges of elements. If `ragged`, each block has its own depth.
  static constexpr Item of(const schedule::WorkItem& work, const Tiling& tiling, bool ragged) {
    const Range depth = tiling.depth.range(work.k_steps);
    const bool is_split = work.slots.size > 0;
    const bool is_first =
        is_split ? work.slot == work.slots.begin : ragged || work.k_steps.begin == 0;
    const bool is_last =
        is_split ? work.slot + 1 == work.slots.end() : ragged || depth.end() == tiling.depth.size;
    return {work.batch, tiling.rows.range({work.row, 1}), tiling.columns.range({work.column, 1}),
            depth,      !is_split && !is_first,           is_first,
            is_last};
  }
};

}  // namespace tilewright
