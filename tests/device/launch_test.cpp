// How a tile program is launched: its schedules, states, passes and refusals.

#include "tilewright/device/launch.hpp"

#include "support/executors.hpp"
#include "support/matrix.hpp"

namespace tilewright::test {
namespace {

using OnPortable = Targets<arch::Portable>;

/// Sums each row of x, in steps of 8 columns.
auto row_sums(const TestMatrix& x, const TestMatrix& out) {
  return [&](auto& worker, const Item& item) {
    const Tile sums = worker.state(item.rows.size, 1, 0);
    for (const Range step : worker.steps(item.depth, 8)) {
      const Tile part = worker.load(view(x.matrix()).rows(item.rows).columns(step));
      worker.assign(sums, sums + worker.row_sum(part));
    }
    const auto add_up = [&](const Tile& into, const Tile& from) {
      worker.assign(into, into + from);
    };
    if (worker.combine(sums, add_up)) worker.store(view(out.matrix()).rows(item.rows), sums);
  };
}

TEST(Launch, EveryScheduleCombinesInAFixedOrder) {
  const TestMatrix x = TestMatrix(13, 300).randomize(1);
  const TestMatrix ones = TestMatrix(300, 1).fill([](Index, Index) { return 1.0F; });
  const Tiling tiling{.rows = {13, 3}, .depth = {300, 8}};
  for (const auto& schedule : schedule::Auto::schedules) {
    for (const int workers : {1, 2, 3, 7}) {
      ShuffledExecutor shuffled(workers);
      ThreadPool threads(workers);
      const TestMatrix first(13, 1);
      const TestMatrix again(13, 1);
      LaunchOptions options{.context = {&threads}, .schedule = schedule.name(), .workers = workers};
      ASSERT_OK(launch<OnPortable>(tiling, row_sums(x, first), options));
      EXPECT_TRUE(is_product(first, x, ones)) << schedule.name() << " " << workers;
      options.context.executor = &shuffled;
      ASSERT_OK(launch<OnPortable>(tiling, row_sums(x, again), options));
      EXPECT_TRUE(matches(again, [&](Index row, Index) { return Expected{first(row, 0)}; }));
    }
  }
}

TEST(Launch, SplitsOnlyABodyThatCombines) {
  const TestMatrix x(1, 1 << 20);
  const TestMatrix out(1, 1);
  const Tiling tiling{.depth = {1 << 20, 8192}};
  ShuffledExecutor four(4);
  LaunchOptions options{.context = {&four}};
  EXPECT_EQ(plan_launch<OnPortable>(tiling, row_sums(x, out), options)->workers, 4);

  const auto ordered = [&](auto& worker, const Item& item) {
    worker.store(view(out.matrix()),
                 worker.row_sum(worker.load(view(x.matrix()).columns(item.depth))));
  };
  EXPECT_EQ(plan_launch<OnPortable>(tiling, ordered, options)->workers, 1);
  EXPECT_TRUE(fails_with(launch<OnPortable>(schedule::StreamK<>{}, tiling, ordered, options),
                         "so the body must call combine"));
  EXPECT_TRUE(
      fails_with(launch<OnPortable>(schedule::SingleCoreSplitK<>{}, tiling, ordered, options),
                 "keep its results in a state"));
  EXPECT_EQ(out.written(), 0);
}

TEST(Launch, BatchInvariantModeSplitsOnlyAtFixedPlaces) {
  const TestMatrix x = TestMatrix(1, 1 << 16).randomize(2);
  const TestMatrix out(1, 1);
  const Tiling tiling{.depth = {1 << 16, 8}};
  const auto with = [](Index workers) {
    return LaunchOptions{.context = {.batch_invariant = true}, .workers = workers};
  };
  EXPECT_EQ(plan_launch<OnPortable>(tiling, row_sums(x, out), with(4))->workers, 1);
  EXPECT_TRUE(
      fails_with(launch<OnPortable>(schedule::StreamK<>{}, tiling, row_sums(x, out), with(4)),
                 "batch-invariant mode forbids"));
  std::vector<double> sums;
  for (const Index workers : {1, 3, 5}) {
    ASSERT_OK(launch<OnPortable>(schedule::SplitK<AnySwizzle, 6>{}, tiling, row_sums(x, out),
                                 with(workers)));
    sums.push_back(out(0, 0));
  }
  EXPECT_EQ(sums, std::vector(3, sums[0]));
}

TEST(Launch, CarriesAStateFromPieceToPiece) {
  const TestMatrix x = TestMatrix(40, 6).fill([](Index row, Index) { return f32(row); });
  const TestMatrix out(40, 6);
  const auto running_sums = [&](auto& worker, const Item& item) {
    const Tile before = worker.state(1, item.columns.size, 0);
    const Tile own = worker.load(view(x.matrix()).rows(item.depth).columns(item.columns));
    worker.store(view(out.matrix()).rows(item.depth).columns(item.columns),
                 worker.column_cumsum(own) + before);
    worker.assign(before, before + worker.column_sum(own));
  };
  ASSERT_OK(launch<OnPortable>(schedule::SingleCoreSplitK<>{},
                               {.columns = {6, 2}, .depth = {40, 7}}, running_sums,
                               {.workers = 2}));
  EXPECT_TRUE(matches(out, [](Index row, Index) { return Expected{double(row * (row + 1)) / 2}; }));
}

TEST(Launch, CommitsInTheSchedulesOrder) {
  // Each commit appends a digit.
  const TestMatrix out = TestMatrix(1, 1).fill([](Index, Index) { return 0.0F; });
  const auto compute = [](auto& worker, const Item& item) {
    worker.state(1, 1, static_cast<f32>(item.batch + 1));
  };
  const auto commit = [&](auto& worker, const Item& /*item*/) {
    worker.store(view(out.matrix()), worker.load(view(out.matrix())) * 10 + worker.state(1, 1, 0));
  };
  ThreadPool threads(3);
  ASSERT_OK(launch<OnPortable>({.batches = 7}, InOrder{compute, commit},
                               {.context = {&threads}, .workers = 3}));
  EXPECT_EQ(out(0, 0), 1234567);
}

TEST(Launch, ItsScratchIsThatOfOneStep) {
  const auto bytes = [](Index steps) {
    const auto body = [&](auto& worker, const Item& item) {
      for (const Range step : worker.steps(item.depth, 1)) worker.tile(step.size * 100, 16, 0);
    };
    return plan_launch<OnPortable>({.depth = {steps, 1}}, body)->workspace_bytes;
  };
  EXPECT_EQ(bytes(1), 100 * 16 * bytes_of<f32>);
  EXPECT_EQ(bytes(1000), bytes(1));
}

TEST(Launch, StepsFreeOnlyTheTilesOfTheirOwnTurns) {
  const TestMatrix out(1, 1);
  const auto body = [&](auto& worker, const Item& /*item*/) {
    const auto steps = worker.steps({0, 3}, 1);
    const Tile total = worker.tile(1, 1, 0);
    for (const Range step : steps) worker.assign(total, total + worker.tile(step.size, 1, 1));
    worker.store(view(out.matrix()), total);
  };
  ASSERT_OK(launch<OnPortable>({}, body));
  EXPECT_EQ(out(0, 0), 3);
}

TEST(Launch, ReusesOnlyTheRowsThatWereStagedLast) {
  const TestMatrix x = TestMatrix(2, 1).fill([](Index row, Index) { return f32(row + 1); });
  const TestMatrix out(2, 3);
  const auto body = [&](auto& worker, const Item& item) {
    for (const Range row : worker.steps({0, 2}, 1)) {
      const Staged own = worker.stage(view(x.matrix()).rows(row), {.reusable = true});
      worker.store(view(out.matrix()).rows(row).columns(item.columns),
                   worker.matmul(own, worker.tile(1, 1, 1)));
    }
  };
  ASSERT_OK(launch<OnPortable>({.columns = {3, 1}}, body));
  EXPECT_TRUE(matches(out, [&](Index row, Index) { return Expected{x(row, 0)}; }));
}

TEST(Launch, CutsBlocksToGiveWorkersEqualShares) {
  const auto blocks = [](Index rows) {
    const Tiling tiling{.rows = {rows, 500, 64}, .columns = {.size = 1000, .least = 64}};
    const Tiling cut =
        plan_launch<OnPortable>(tiling, [](auto&, const Item&) {}, {.workers = 2})->tiling;
    return std::pair(cut.rows.block, cut.columns.block);
  };
  EXPECT_EQ(blocks(1), (std::pair<Index, Index>(1, 512)));
  EXPECT_EQ(blocks(130), (std::pair<Index, Index>(65, 1000)));
  EXPECT_EQ(blocks(1200), (std::pair<Index, Index>(300, 1000)));
}

TEST(Launch, WorkersShareTheProductsOfALoneBlock) {
  const TestMatrix a = TestMatrix(60, 200).randomize(3);
  const TestMatrix b = TestMatrix(200, 150).randomize(4);
  const TestMatrix out(60, 150);
  const auto body = [&](auto& worker, const Item& /*item*/) {
    worker.store(view(out.matrix()), worker.matmul(view(a.matrix()), view(b.matrix())));
  };
  ThreadPool threads(3);
  const Result<LaunchPlan> plan = plan_launch<OnPortable>({}, body, {.context = {&threads}});
  EXPECT_TRUE(plan->shares_products);
  EXPECT_EQ(plan->workers, 3);
  EXPECT_EQ(plan->operations, 2 * 60 * 200 * 150);
  ASSERT_OK(launch<OnPortable>({}, body, {.context = {&threads}}));
  EXPECT_TRUE(is_product(out, a, b));
}

TEST(Launch, AMistakeInTheLastItemStopsTheFirstFromWriting) {
  const TestMatrix out(4, 4);
  const TestMatrix table(3, 4);
  const auto refuses =
      [&](std::string_view words,
          FunctionRef<void(
              Worker<detail::Composition<pipeline::Auto, schedule::Auto, OnPortable>>&)>
              mistake) {
        const auto body = [&](auto& worker, const Item& item) {
          worker.store(view(out.matrix()).rows(item.rows), worker.tile(1, 4, 1));
          if (item.rows.begin == 3) mistake(worker);
        };
        EXPECT_TRUE(fails_with(launch<OnPortable>({.rows = {4, 1}}, body), words));
        EXPECT_EQ(out.written(), 0) << words;
      };
  refuses("matmul's a is 2x3 and its b is 2x3",
          [](auto& w) { w.matmul(w.tile(2, 3), w.tile(2, 3)); });
  refuses("are in one expression", [](auto& w) { w.evaluate(w.tile(2, 3) + w.tile(3, 3)); });
  refuses("is assigned to a tile of 1x3", [](auto& w) { w.assign(w.tile(1, 3), w.tile(2, 3)); });
  refuses("the stored tile is 2x4; it must be 1x4", [&](auto& w) {
    w.store(view(out.matrix()).rows({3, 1}), w.tile(2, 4));
  });
  refuses("asks for 2 rows from number 3, of 4", [&](auto&) { view(out.matrix()).rows({3, 2}); });
  refuses("asks for 1 columns from number -1", [](auto& w) { w.tile(2, 2).columns({-1, 1}); });
  refuses("1 matrices from number 1, of 1", [&](auto&) { view(out.matrix()).matrix(1); });
  refuses("after the end of the step", [](auto& w) {
    std::vector<Tile> kept;
    for (const Range step : w.steps({0, 2}, 1)) kept.push_back(w.tile(step.size, 1));
    w.tile(1, 1);
    w.row_sum(kept[0]);
  });
  refuses("the item's only state", [](auto& w) {
    w.state(1, 1);
    static_cast<void>(w.combine(w.state(1, 1), [](auto, auto) {}));
  });
  refuses("is assigned to a tile of 1x1", [](auto& w) {
    static_cast<void>(
        w.combine(w.state(1, 1), [&](const Tile& into, auto) { w.assign(into, w.tile(2, 2)); }));
  });
  refuses("row 3 is asked for",
          [&](auto& w) { w.gather(view(table.matrix()), std::array<Index, 1>{3}); });
  refuses("a tile is -1x2", [](auto& w) { w.tile(-1, 2); });
  refuses("a step's size is 0", [](auto& w) { w.steps({0, 1}, 0); });
  refuses("no tw::acc", [](auto& w) { w.evaluate(w.tile(1, 1) + acc); });
  refuses("reads other elements of the tile", [](auto& w) {
    const Tile own = w.tile(2, 2);
    w.assign(own, own - own.columns({0, 1}));
  });
  refuses("the tile of sums overlaps a", [](auto& w) {
    const Tile own = w.tile(2, 2);
    w.matmul_add(own, own, w.tile(2, 2));
  });
  refuses("was staged before other rows", [&](auto& w) {
    const Staged first = w.stage(view(table.matrix()));
    w.stage(view(table.matrix()));
    w.matmul(first, w.tile(4, 1));
  });
  refuses("the loaded matrix has shape [3, 4]",
          [&](auto& w) { w.store(view(out.matrix()), w.tile(4, 4), acc + load(table.matrix())); });
}

TEST(Launch, ABodyThatChangesAfterItWasAskedIsStopped) {
  Index rows = 0;
  const auto growing = [&](auto& worker, const Item& /*item*/) { worker.tile(rows += 100, 16, 0); };
  EXPECT_TRUE(fails_with(launch<OnPortable>({}, growing), "the same operations each time"));
  EXPECT_TRUE(
      fails_with(launch<OnPortable>({.rows = {-1}}, growing), "the tiling has a size of -1"));
  EXPECT_TRUE(fails_with(launch<OnPortable>({}, growing, {.kind = {"a\"b"}}), "name is"));
}

}  // namespace
}  // namespace tilewright::test
