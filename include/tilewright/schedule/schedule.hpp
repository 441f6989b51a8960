#pragma once

#include <concepts>
#include <optional>
#include <string_view>

#include "tilewright/schedule/swizzle.hpp"

// A schedule cuts a product into shares, each a short list of work items. Worker w starts with
// share w; the others go, in order, to whichever worker is free. So workers of equal speed take
// them in turn, a slow one delays nobody, and who runs a share does not change its bits.

namespace tilewright::schedule {

/// One output block and a range of its K steps.
struct WorkItem {
  Index batch = 0;
  Index row = 0;
  Index column = 0;
  Range k_steps;

  /// Where the sums are kept, unless the item is the whole block.
  Index slot = 0;

  /// The slots of all the block's pieces, if it is split.
  Range slots{};

  /// Returns piece number `piece` of a block whose pieces use the shared slots `all`. Pieces may
  /// run in any order: the last to finish adds them up in slot order, and applies the epilogue.
  constexpr WorkItem split(Range steps, Range all, Index piece) const {
    return {batch, row, column, steps, all.begin + piece, all.size > 1 ? all : Range{}};
  }

  /// A piece of a block that one share does alone, in rising order of K. The sums are carried from
  /// piece to piece in the output, or else in the worker's own slot number `own`.
  constexpr WorkItem carried(Range steps, Index own) const {
    return {batch, row, column, steps, own};
  }

  friend constexpr bool operator==(const WorkItem&, const WorkItem&) = default;
};

/// The blocks of a product, and the workers that they are for.
struct Grid {
  Index batches = 1;
  Index rows = 0;
  Index columns = 0;
  Index k_steps = 1;
  Index workers = 1;
  RuntimeSwizzle swizzle{};

  constexpr Index blocks() const { return batches * rows * columns; }

  constexpr bool holds(const WorkItem& item) const {
    return std::min({item.batch, item.row, item.column, item.k_steps.begin, item.k_steps.size}) >=
               0 &&
           item.batch < batches && item.row < rows && item.column < columns &&
           item.k_steps.size <= k_steps - item.k_steps.begin;
  }

  /// Returns the whole block at position `number` in the swizzle's order.
  constexpr WorkItem block(Index number) const {
    const BlockCoordinate place = swizzle(number % (rows * columns), rows, columns);
    return {number / (rows * columns), place.row, place.column, {0, k_steps}};
  }
};

/// The shares and slots that a schedule needs for a Grid. A slot holds one block's sums.
struct Outline {
  Index shares = 0;
  Index shared_slots = 0;
  Index own_slots = 0;  ///< For each worker.

  friend constexpr bool operator==(const Outline&, const Outline&) = default;
};

/// `item(grid, share, position)` gives a share's items in order, and then nothing. The grid has at
/// least one block.
///
/// A schedule may also have `splits_k = true`, which has the planner try larger and shallower
/// blocks; `fixed_cuts = true`, if where it splits depends on the number of K steps alone, so that
/// a tile program may use it in batch-invariant mode; `keeps_a = true`, if one item after another
/// has the same tile of A; and a `swizzle` to be used in place of the planner's.
template <class S>
concept Schedule = requires(const S& schedule, const Grid& grid, Index number) {
  { S::name } -> std::convertible_to<std::string_view>;
  { schedule.outline(grid) } -> std::same_as<Outline>;
  { schedule.item(grid, number, number) } -> std::same_as<std::optional<WorkItem>>;
};

}  // namespace tilewright::schedule
