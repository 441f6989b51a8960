#pragma once

#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule {

/// Each block is computed whole by one worker.
template <class Order = AnySwizzle>
struct DataParallel {
  static constexpr std::string_view name = "data_parallel";
  static constexpr auto swizzle = Order::value;

  static constexpr Outline outline(const Grid& grid) { return {grid.blocks()}; }

  static constexpr std::optional<WorkItem> item(const Grid& grid, Index share, Index position) {
    if (position > 0) return std::nullopt;
    return grid.block(share);
  }
};

}  // namespace tilewright::schedule
