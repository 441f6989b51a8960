#include "support/draws.hpp"
#include "tilewright/schedule/grouped.hpp"
#include "tilewright/schedule/verify.hpp"

namespace tilewright::schedule {
namespace {

using test::fails_with;

/// For each worker, if they all keep pace.
template <class S>
std::vector<std::vector<WorkItem>> work_of(const S& schedule, const Grid& grid) {
  std::vector<std::vector<WorkItem>> work(static_cast<std::size_t>(grid.workers));
  for (Index share = 0; share < schedule.outline(grid).shares; ++share) {
    for_each_item(schedule, grid, share, [&](const WorkItem& item) {
      work[static_cast<std::size_t>(share % grid.workers)].push_back(item);
    });
  }
  return work;
}

Index steps_of(const std::vector<WorkItem>& items) {
  Index steps = 0;
  for (const WorkItem& item : items) steps += item.k_steps.size;
  return steps;
}

void for_many_grids(const std::function<void(const Grid&)>& check) {
  test::Draws draws(1);
  for (Index trial = 0; trial < 256 * 12 && !::testing::Test::HasFailure(); ++trial) {
    const Index side = draws.among(std::array{2, 6, 24});
    const Grid grid{draws.up_to(2),
                    draws.up_to(side),
                    draws.up_to(side),
                    draws.up_to(draws.among(std::array{3, 12, 300 / static_cast<int>(side)})),
                    1 + trial % 256,
                    {draws.up_to(9), draws.among(std::array{Bands::rows, Bands::columns})}};
    SCOPED_TRACE(::testing::Message() << "trial " << trial);
    check(grid);
  }
}

TEST(Schedules, CoverEachStepOfEachBlockOnce) {
  for_many_grids([](const Grid& grid) {
    for (const auto& schedule : Auto::schedules)
      EXPECT_OK(verify(schedule, grid)) << schedule.name();
    EXPECT_OK(verify(SplitK<AnySwizzle, 3>{}, grid));
  });
}

TEST(Schedules, HybridsNeedAtMostTwoSlotsToAWorker) {
  for_many_grids([](const Grid& grid) {
    EXPECT_LE(StreamK<>::outline(grid).shared_slots, 2 * grid.workers);
    EXPECT_LE(TailSplitK<>::outline(grid).shared_slots, grid.workers);
    EXPECT_LE(SplitK<>::outline(grid).shared_slots, 8 * grid.workers);
  });
}

TEST(StreamK, LeavesNoWorkerMoreThanOneStepBehind) {
  for_many_grids([](const Grid& grid) {
    for (const auto& items : work_of(StreamK<>{}, grid)) {
      const Index behind = ceil_div(grid.blocks() * grid.k_steps, grid.workers) - steps_of(items);
      ASSERT_TRUE(behind == 0 || behind == 1);
    }
  });
}

TEST(StreamK, DealsTwelveBlocksOfFiveStepsThreeToAWorker) {
  const Grid grid{.rows = 512 / 128, .columns = 2048 / 256, .k_steps = 1280 / 256, .workers = 20};
  int straddlers = 0;
  for (std::vector<WorkItem> items : work_of(StreamK<>{}, grid)) {
    EXPECT_EQ(items.back().k_steps, (Range{0, 5}));
    EXPECT_EQ(items.back().slots.size, 0);
    items.pop_back();
    EXPECT_EQ(steps_of(items), 3);
    straddlers += items.size() == 2 ? 1 : 0;
  }
  EXPECT_EQ(straddlers, 8);
}

TEST(StreamK, RunsItsRaggedWaveBeforeTheLastFullOne) {
  for (const auto& items :
       work_of(StreamK<>{}, {.rows = 13, .columns = 1, .k_steps = 8, .workers = 4})) {
    std::vector<Index> sizes;
    sizes.reserve(items.size());
    for (const WorkItem& item : items) sizes.push_back(item.k_steps.size);
    EXPECT_EQ(sizes, (std::vector<Index>{8, 8, 2, 8}));
  }
}

TEST(SplitK, CutsTheLastQuarterOfADeepKFiner) {
  for (const auto& items :
       work_of(SplitK<>{}, {.rows = 1, .columns = 2, .k_steps = 48, .workers = 4})) {
    ASSERT_EQ(items.size(), 4);
    EXPECT_EQ(items.front().k_steps.size, 18);
    EXPECT_EQ(steps_of(items), 24);
  }
}

TEST(TailSplitK, CutsEachTailBlockIntoEqualParts) {
  std::vector<Index> steps;
  for (const auto& items :
       work_of(TailSplitK<>{}, {.rows = 9, .columns = 1, .k_steps = 9, .workers = 7})) {
    steps.push_back(steps_of(items));
  }
  EXPECT_EQ(steps, (std::vector<Index>{12, 12, 12, 12, 12, 12, 9}));
}

TEST(SingleCoreSplitK, DoesOneStepOfEveryBlockBeforeTheNext) {
  std::vector<std::pair<Index, Index>> order;
  for_each_item(SingleCoreSplitK<>{}, {.rows = 1, .columns = 2, .k_steps = 2}, 0,
                [&](const WorkItem& item) { order.emplace_back(item.k_steps.begin, item.column); });
  EXPECT_EQ(order, (std::vector<std::pair<Index, Index>>{{0, 0}, {0, 1}, {1, 0}, {1, 1}}));
}

TEST(SingleCoreSplitK, DealsBlocksEvenlyWhateverTheRows) {
  for (const auto& items :
       work_of(SingleCoreSplitK<>{}, {.rows = 16, .columns = 32, .k_steps = 3, .workers = 24})) {
    EXPECT_TRUE(steps_of(items) == 3 * 21 || steps_of(items) == 3 * 22) << steps_of(items);
  }
}

/// Split-K, with its third share's item changed.
struct Faulty {
  std::function<void(WorkItem&)> change;

  static Outline outline(const Grid& grid) { return SplitK<AnySwizzle, 2>::outline(grid); }

  std::optional<WorkItem> item(const Grid& grid, Index share, Index position) const {
    auto item = SplitK<AnySwizzle, 2>::item(grid, share, position);
    if (item && share == 2) change(*item);
    return item;
  }
};

TEST(Verify, FindsEachKindOfFault) {
  const auto with = [](const std::function<void(WorkItem&)>& change) {
    return verify(Faulty{change}, {.rows = 2, .columns = 1, .k_steps = 4, .workers = 4});
  };
  EXPECT_OK(with([](WorkItem&) {}));
  EXPECT_TRUE(fails_with(with([](WorkItem& item) { item.k_steps = {1, 3}; }), "exactly once"));
  EXPECT_TRUE(fails_with(with([](WorkItem& item) { item.k_steps = {3, 1}; }), "exactly once"));
  EXPECT_TRUE(fails_with(with([](WorkItem& item) { item.row = 2; }), "outside the grid"));
  EXPECT_TRUE(fails_with(with([](WorkItem& item) { item.slot = 0; }), "another item has"));
  EXPECT_TRUE(fails_with(with([](WorkItem& item) { item.slots = {1, 2}; }), "other slots"));
}

TEST(Groups, OnlyTheLargeAndTheLastAreDivided) {
  std::vector<detail::GroupLoad> loads;
  for (Index group = 0; group < 20; ++group) loads.push_back({group, group == 7 ? 5000 : 10});
  detail::balance_groups(loads, 4);
  EXPECT_EQ(loads.front().group, 7);
  EXPECT_EQ(loads.front().workers, 4);
  EXPECT_EQ(loads[1].workers, 1);
  EXPECT_EQ(loads.back().workers, 4);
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
