// Products of a tile program with paged rows, and schedules of ragged blocks.

#include "support/executors.hpp"
#include "support/matrix.hpp"
#include "tilewright/device/launch.hpp"

namespace tilewright::test {
namespace {

using PagesWorker = Worker<detail::Composition<>>;

/// 12 pages of `page_rows` rows, of which a table names some, out of order.
struct Pool {
  static constexpr Index width = 24;
  static constexpr std::array<Index, 9> table{7, 2, 11, 0, 5, 9, 3, 10, 1};

  Index page_rows;
  TestMatrix values = TestMatrix(12 * page_rows, width).randomize(1);
  TestMatrix scales = TestMatrix(12 * page_rows, 1).randomize(2);

  PagedView<f32> view(bool scaled) const {
    const auto pages = [&](const TestMatrix& all) {
      return AnyArray(array(all.matrix().data(), {12, page_rows, all.columns()}));
    };
    return {{pages(values), scaled ? std::optional(pages(scales)) : std::nullopt}, {}, table};
  }

  /// Those rows of the view, as a plain matrix.
  TestMatrix plain(Range rows, bool scaled) const {
    return TestMatrix(rows.size, width).fill([&](Index row, Index column) {
      const Index own = rows.begin + row;
      const Index stored = detail::nth(table, own / page_rows) * page_rows + own % page_rows;
      return static_cast<f32>(values(stored, column) * (scaled ? scales(stored, 0) : 1));
    });
  }
};

Status run_on_pages(Isa isa, FunctionRef<void(PagesWorker&)> body) {
  return launch({}, [&](PagesWorker& worker, const Item& /*item*/) { body(worker); },
                {.context = {.isa = isa}});
}

void check_products(Isa isa, Index page_rows, Index rows, bool scaled) {
  const Pool pool{page_rows};
  const Range fetched{3, 41};
  const Range part{16, 23};
  const TestMatrix b = pool.plain(fetched.part(part.begin, part.size), scaled);
  const TestMatrix queries = TestMatrix(rows, Pool::width).randomize(3);
  const TestMatrix weights = TestMatrix(rows, part.size).randomize(4);
  const TestMatrix scores(rows, part.size);
  const TestMatrix sums(rows, Pool::width);
  ASSERT_OK(run_on_pages(isa, [&](PagesWorker& worker) {
    const PagedView<f32> all = pool.view(scaled);
    PageBuffer keys = worker.page_buffer(transposed(all), {fetched.size, rows, rows});
    PageBuffer values = worker.page_buffer(all, {fetched.size, rows, rows});
    worker.fetch(keys, {fetched}, {{0, 20}});
    worker.fetch(values, {fetched});
    worker.store(view(scores.matrix()),
                 worker.matmul(worker.load(view(queries.matrix())), keys.part(part)));
    worker.store(view(sums.matrix()),
                 worker.matmul(worker.load(view(weights.matrix())), values.part(part)));
  }));
  EXPECT_TRUE(is_product(scores, queries, b.transposed()));
  EXPECT_TRUE(is_product(sums, weights, b));
}

TEST(Pages, MultiplyAsPlainRowsDo) {
  AllTargets::for_each_available([&](auto target) {
    for (const Index page_rows : {5, 16, 40}) {
      for (const Index rows : {1, 3, 30}) {
        SCOPED_TRACE(testing::Message() << name_of(target.isa) << " " << page_rows << " " << rows);
        check_products(target.isa, page_rows, rows, false);
        check_products(target.isa, page_rows, rows, true);
      }
    }
  });
}

TEST(Pages, AZeroHidesARowOnlyIfAsked) {
  const TestMatrix values =
      TestMatrix(4, 2).fill([](Index row, Index) { return row == 1 ? nan : 2; });
  for (const bool hidden : {true, false}) {
    const TestMatrix out(1, 2);
    ASSERT_OK(run_on_pages(Isa::portable, [&](PagesWorker& worker) {
      const PagedView<f32> all(values.matrix());
      PageBuffer buffer = worker.page_buffer(all, {4, 1, 1});
      worker.fetch(buffer, {{0, 4}});
      const Tile weights = worker.tile(1, 4, 1);
      worker.assign(weights.columns({1, 1}), 0);
      const Tile sums = worker.tile(1, 2, 10);
      worker.matmul_add(sums, weights, buffer.whole().hidden_by_zeros(hidden));
      worker.store(view(out.matrix()), sums);
    }));
    EXPECT_TRUE(hidden ? out(0, 1) == 16 : std::isnan(out(0, 1))) << out(0, 1);
  }
}

TEST(Pages, MistakesAreRefused) {
  const Pool pool{16};
  const PagedView<f32> all = pool.view(false);
  const auto refuses = [&](std::string_view words,
                           FunctionRef<void(PagesWorker&, PageBuffer&)> mistake) {
    const auto body = [&](PagesWorker& worker) {
      PageBuffer buffer = worker.page_buffer(all, {32, 2, 2});
      worker.fetch(buffer, {{0, 32}});
      mistake(worker, buffer);
    };
    EXPECT_TRUE(fails_with(run_on_pages(Isa::portable, body), words));
  };
  refuses("the buffer was made for 32", [&](auto& w, auto& b) { w.fetch(b, {{0, 33}}); });
  refuses("a multiple of 16", [](auto& w, auto& b) { w.matmul(w.tile(1, 4), b.part({3, 4})); });
  refuses("a has 3 rows", [](auto& w, auto& b) { w.matmul(w.tile(3, 32), b.whole()); });
  refuses("it must be 1x32", [](auto& w, auto& b) { w.matmul(w.tile(1, 31), b.whole()); });
  refuses("1 matrices from number 1, of 1", [](auto& w, auto& b) { w.fetch(b, {{0, 1}, 1}); });
  refuses("before any fetch", [&](auto& w, auto&) { w.page_buffer(all, {1, 1, 1}).whole(); });
  refuses("entry 0 of a list of pages is 12", [&](auto& w, auto&) {
    const std::array<Index, 1> beyond{12};
    const PagedView<f32> wrong(array(pool.values.matrix().data(), {12, 16, Pool::width}), {},
                               beyond);
    PageBuffer buffer = w.page_buffer(wrong, {16, 1, 1});
    w.fetch(buffer, {{0, 1}});
  });
  static_assert(!std::is_constructible_v<PagedView<f32>, AnyArray, BatchIndex, std::vector<Index>>);
}

TEST(RaggedSchedule, GivesEachBlockItsOwnDepth) {
  // Block b sums the whole numbers from 10 b up to its own end.
  constexpr std::array<Index, 3> ends{400, 30, 90};
  std::vector<schedule::RaggedBlock> blocks;
  for (Index block = 0; block < 3; ++block)
    blocks.push_back({{block, 0, 0, {block, detail::nth(ends, block) / 10 - block}}, 1});
  const TestMatrix numbers = TestMatrix(1, 400).fill([](Index, Index i) { return f32(i); });
  for (const Index workers : {1, 4}) {
    const TestMatrix out(3, 1);
    const auto body = [&](PagesWorker& worker, const Item& item) {
      const Tile sum = worker.state(1, 1, 0);
      EXPECT_FALSE(item.continues);
      worker.assign(sum,
                    sum + worker.row_sum(worker.load(view(numbers.matrix()).columns(item.depth))));
      const auto add_up = [&](const Tile& into, const Tile& from) {
        worker.assign(into, into + from);
      };
      if (worker.combine(sum, add_up)) worker.store(view(out.matrix()).rows({item.batch, 1}), sum);
    };
    ShuffledExecutor executor(static_cast<int>(workers));
    const schedule::Ragged ragged(blocks, {workers});
    EXPECT_EQ(ragged.items().size() > 3, workers > 1);
    ASSERT_OK(launch(ragged, {.batches = 3, .depth = {400, 10}}, body,
                     {.context = {&executor}, .workers = workers}));
    EXPECT_TRUE(matches(out, [&](Index block, Index) {
      const Index end = detail::nth(ends, block);
      return Expected{double((end - 10 * block) * (10 * block + end - 1)) / 2};
    }));
  }
}

TEST(RaggedSchedule, BlocksMustFitTheTilingOnce) {
  const auto launch_with = [](std::initializer_list<schedule::RaggedBlock> blocks, Index batches) {
    return launch(schedule::Ragged(blocks, {2, 0}), {.batches = batches, .depth = {4, 1}},
                  [](PagesWorker& /*worker*/, const Item& /*item*/) {});
  };
  EXPECT_TRUE(fails_with(launch_with({{{1, 0, 0, {0, 1}}, 1}}, 1), "within the tiling's 1x1x1"));
  EXPECT_TRUE(fails_with(launch_with({{{0, 0, 0, {0, 1}}, 1}}, 0), "within the tiling's 0x1x1"));
  EXPECT_TRUE(fails_with(launch_with({{{0, 0, 0, {2, 3}}, 1, false}}, 1), "has steps 2 to 5"));
  EXPECT_TRUE(
      fails_with(launch_with({{{0, 0, 0, {0, 1}}, 1}, {{0, 0, 0, {3, 1}}, 1}}, 1), "listed twice"));
}

TEST(TunedLaunches, IgnoreAScheduleThatTheyLack) {
  const Tuning tuning({{Isa::portable,
                        2,
                        {},
                        {.schedule = "split_k", .block = GemmShape{0, 20, 0}, .workers = 2},
                        "",
                        false,
                        false,
                        StoredProgramKind{"own", {1, 100, 1}, 1, "", ""}}});
  ShuffledExecutor two(2);
  const Result<LaunchPlan> plan = plan_launch(
      schedule::OneOf<schedule::DataParallel<>, schedule::StreamK<>>{},
      {.columns = {.size = 100, .least = 24}}, [](PagesWorker& /*worker*/, const Item& /*item*/) {},
      {.context = {&two, Isa::portable}, .tuning = &tuning, .kind = {"own"}});
  ASSERT_OK(plan.status());
  EXPECT_EQ(plan->schedule, "data_parallel");
  EXPECT_EQ(plan->tiling.columns.block, 32);
}

TEST(Samples, OnlyTheyAreAskedAboutAndTheyMustNeedTheMost) {
  Index asked = 0;
  const auto body = [&](PagesWorker& worker, const Item& item) {
    asked += worker.is_sizing() ? 1 : 0;
    worker.tile(item.batch + 1, 16, 0);
  };
  const auto with_sample = [&](Index share) {
    return launch(schedule::DataParallel<>{}, {.batches = 5}, body,
                  {.workers = 1, .samples = {&share, 1}});
  };
  EXPECT_OK(with_sample(4));
  EXPECT_EQ(asked, 1);
  EXPECT_TRUE(fails_with(with_sample(3), "bytes of tiles"));
  EXPECT_TRUE(fails_with(with_sample(5), "sampled shares"));
}

}  // namespace
}  // namespace tilewright::test
