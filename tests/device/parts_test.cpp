// Compositions with a user's own parts, and groups.

#include "support/matrix.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright::test {
namespace {

using Portable = Targets<arch::Portable>;
using Plain = Gemm<f32, f32, f32>::with<Portable>;
using Grouped = GroupedGemm<f32, f32, f32>::with<Portable>;

class Parts : public ::testing::Test {
 protected:
  GemmOptions options(std::string_view pipeline, std::string_view schedule) {
    return {{&pool}, {pipeline, schedule, GemmShape{12, 32, 16}}};
  }

  ThreadPool pool{5};
  TestMatrix a = TestMatrix(30, 70).randomize(1);
  TestMatrix b = TestMatrix(70, 100, DType::f32, Form::columns).randomize(2);
  TestMatrix out{30, 100};
};

TEST_F(Parts, ACallbackIsToldOfEachBlockOnceItIsWritten) {
  for (const auto& schedule : schedule::Auto::schedules) {
    for (const char* pipeline : {"preload", "resident_a"}) {
      const TestMatrix result(30, 100);
      std::atomic<Index> right{0};
      const pipeline::WithCallback policy([&](const Place& place) {
        for (Index i = place.rows.begin; i < place.rows.end(); ++i) {
          for (Index j = place.columns.begin; j < place.columns.end(); ++j) {
            const auto [value, tolerance] = product_at(a, b, i, j);
            right += std::abs(result(i, j) - value) <= tolerance ? 1 : 100000;
          }
        }
      });
      const Plain::with<decltype(policy)> gemm(options(pipeline, schedule.name()), policy);
      ASSERT_OK(gemm.run(a.matrix(), b.matrix(), result.matrix()));
      EXPECT_EQ(right, 30 * 100) << pipeline << ", " << schedule.name();
    }
  }
}

TEST_F(Parts, ACallbackMayRunItsOwnCompositionOnAnotherShape) {
  using Policy = pipeline::WithCallback<std::function<void(const Place&)>>;
  SerialExecutor serial;
  const TestMatrix tall = TestMatrix(2200, 70).randomize(3);
  const TestMatrix result(2200, 100);
  const Plain::with<Policy> inner({.context = {&serial}}, Policy([](const Place& /*place*/) {}));
  const Plain::with<Policy> outer({.context = {&serial}}, Policy([&](const Place& /*place*/) {
                                    EXPECT_OK(inner.run(a.matrix(), b.matrix(), out.matrix()));
                                  }));
  ASSERT_OK(outer.run(tall.matrix(), b.matrix(), result.matrix()));
  EXPECT_TRUE(is_product(result, tall, b));
  EXPECT_TRUE(is_product(out, a, b));
}

struct CountedPanels : tile::Copies {
  static inline std::atomic<Index> elements{0};

  template <class Target>
  static void panel(const auto& from, const auto& to) {
    elements += from.rows() * from.columns();
    tile::pack<Target>(from, to);
  }
};

TEST_F(Parts, AReplacedCopyShowsThatARingPacksEachPanelOnce) {
  SerialExecutor serial;
  const auto copies_of_b = [&](const char* pipeline, std::optional<Index> stages) {
    CountedPanels::elements = 0;
    const Choice choice{pipeline, "data_parallel", GemmShape{12, 32, 16}, {}, 1, stages};
    EXPECT_OK(
        Plain::with<CountedPanels>({{&serial}, choice}).run(a.matrix(), b.matrix(), out.matrix()));
    EXPECT_TRUE(is_product(out, a, b));
    return static_cast<double>(CountedPanels::elements) / (70 * 100);
  };
  EXPECT_EQ(copies_of_b("preload", {}), 3);
  EXPECT_EQ(copies_of_b("pingpong", {}), 3);
  EXPECT_EQ(copies_of_b("preload_async", 6), 1);
}

TEST_F(Parts, AReplacedCopyIsGivenTheTailColumnsToo) {
  const TestMatrix left = TestMatrix(12, 512).randomize(3);
  const TestMatrix right = TestMatrix(512, 49, DType::f32, Form::columns).randomize(4);
  const TestMatrix result(12, 49);
  CountedPanels::elements = 0;
  const Choice choice{"preload", "data_parallel", GemmShape{12, 49, 512}, {}, 1};
  ASSERT_OK(Plain::with<CountedPanels>({{&pool}, choice})
                .run(left.matrix(), right.matrix(), result.matrix()));
  EXPECT_TRUE(is_product(result, left, right));
  EXPECT_EQ(CountedPanels::elements, 512 * 49);
}

TEST_F(Parts, WhatCouldDeadlockOrCannotFitIsRefused) {
  const auto check = [&](const Choice& choice, bool invariant = false) {
    const auto huge = array(a.matrix().data(), {1 << 20, 1 << 20}, {0, 0});
    return Plain({{.batch_invariant = invariant}, choice})
        .can_implement(array(a.matrix().data(), {0, 1 << 20}), huge,
                       array(out.matrix().data(), {0, 1 << 20}));
  };
  EXPECT_OK(check({.pipeline = "preload_async", .stages = 2}));
  EXPECT_TRUE(fails_with(check({.pipeline = "preload_async", .stages = 1}), "would deadlock"));
  EXPECT_TRUE(fails_with(check({.pipeline = "preload", .stages = 3}), "has no ring"));
  EXPECT_TRUE(fails_with(check({.pipeline = "preload", .block = GemmShape{8, 1 << 20, 1 << 20}}),
                         "must fit in the caches"));
  EXPECT_TRUE(fails_with(check({"preload_async", "auto", GemmShape{8, 512, 512}, {}, 4096, 16}),
                         "must fit"));
  EXPECT_TRUE(fails_with(check({.schedule = "stream_k"}, true), "batch-invariant mode forbids"));
  EXPECT_TRUE(fails_with(check({.pipeline = "shuffle_k"}, true), "batch-invariant mode forbids"));
}

TEST_F(Parts, GroupsAreAListWithPackedWeightsOrRunsOfRows) {
  const auto packed = pack(b.matrix().transposed());
  const std::array<Range, 3> rows{{{0, 1}, {1, 0}, {1, 29}}};
  ASSERT_OK(Grouped(options("auto", "stream_k")).run(3, [&](Index group) {
    const Range own = rows[static_cast<std::size_t>(group)];
    return Product{a.matrix().slice_rows(own), std::cref(*packed), out.matrix().slice_rows(own)};
  }));
  EXPECT_TRUE(is_product(out, a, b));

  const TestMatrix again(30, 100);
  const std::array<Index, 3> ends{1, 1, 30};
  const auto three_times = array(b.matrix().data(), {3, 70, 100}, {0, 1, 70});
  const Grouped gemm(options("preload_async", "split_k"));
  const Index bytes =
      *gemm.workspace_size(a.matrix(), three_times, again.matrix(), RowGroups{ends});
  const GuardedMemory memory(bytes);
  const auto run_in = [&](Index size) {
    return gemm.run_in({memory.data(), static_cast<std::size_t>(size)}, a.matrix(), three_times,
                       again.matrix(), RowGroups{ends});
  };
  EXPECT_TRUE(fails_with(run_in(bytes - 1), "the workspace has"));
  EXPECT_TRUE(fails_with(
      gemm.can_implement(a.matrix(), b.matrix(), again.matrix(), RowGroups{ends}), "3 matrices"));
  EXPECT_EQ(again.written(), 0);
  ASSERT_OK(run_in(bytes));
  EXPECT_TRUE(is_product(again, a, b));
}

}  // namespace
}  // namespace tilewright::test
