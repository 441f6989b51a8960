#include "tilewright/schedule/data_parallel.hpp"

#include <gtest/gtest.h>

#include <set>
#include <tuple>
#include <vector>

namespace tilewright::schedule {
namespace {

void expect_each_block_once(const RuntimeSwizzle& swizzle, const Grid& grid) {
  const DataParallel<> schedule{swizzle};
  std::set<std::tuple<Index, Index, Index>> seen;
  for (Index number = 0; number < schedule.size(grid); ++number) {
    const WorkItem item = schedule.item(grid, number);
    ASSERT_TRUE(item.batch < grid.batches && item.row >= 0 && item.row < grid.rows &&
                item.column >= 0 && item.column < grid.columns);
    ASSERT_EQ(item.k_steps, (Range{0, grid.k_steps}));
    ASSERT_TRUE(seen.emplace(item.batch, item.row, item.column).second);
  }
  EXPECT_EQ(std::ssize(seen), grid.batches * grid.rows * grid.columns);
}

TEST(DataParallel, CoversEachBlockOnceUnderEverySwizzle) {
  for (const Bands direction : {Bands::rows, Bands::columns}) {
    for (Index height = 1; height <= 9; ++height) {
      for (Index size = 0; size < 64; ++size)
        expect_each_block_once({height, direction}, {2, size / 8, size % 8, 3});
    }
  }
}

TEST(Swizzle, CrossesABandFirstAndReturnsAlongTheNext) {
  const std::vector<BlockCoordinate> order{{0, 0}, {1, 0}, {0, 1}, {1, 1}, {2, 1}, {2, 0}};
  for (std::size_t i = 0; i < order.size(); ++i) {
    const auto number = static_cast<Index>(i);
    EXPECT_EQ(Swizzle<2>::value(number, 3, 2), order[i]);
    EXPECT_EQ((Swizzle<2, Bands::columns>::value(number, 2, 3)),
              (BlockCoordinate{order[i].column, order[i].row}));
  }
}

}  // namespace
}  // namespace tilewright::schedule
