#pragma once

#include <concepts>

#include "tilewright/core/index.hpp"

namespace tilewright::schedule {

/// How many blocks a product has along each axis.
struct Grid {
  Index batches = 1;
  Index rows = 0;
  Index columns = 0;
  Index k_steps = 1;
};

/// One output block and a range of its K steps.
struct WorkItem {
  Index batch = 0;
  Index row = 0;
  Index column = 0;
  Range k_steps;

  friend constexpr bool operator==(const WorkItem&, const WorkItem&) = default;
};

/// An order of work over a Grid. Worker w starts with item w; the others go, in order, to whichever
/// worker is free.
template <class S>
concept Schedule = requires(const S& schedule, const Grid& grid, Index number) {
  { schedule.size(grid) } -> std::same_as<Index>;
  { schedule.item(grid, number) } -> std::same_as<WorkItem>;
};

}  // namespace tilewright::schedule
