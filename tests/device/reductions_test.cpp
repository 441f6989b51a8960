// Epilogues that reduce, as trees. python/tests/test_expr.py has them as programs.

#include "support/executors.hpp"
#include "support/matrix.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright::test {
namespace {

using Reducing = Gemm<f32, f32, f32>::with<Targets<arch::Portable>>;

TEST(Reductions, ASumIsExactInAnyOrder) {
  const auto sum_of = [](std::initializer_list<f32> terms) {
    epilogue::detail::ExactSum sum;
    for (const f32 term : terms) sum.add(term);
    return sum.value();
  };
  EXPECT_EQ(sum_of({3e38F, 1, 3e38F, -3e38F, -3e38F}), 1);
  EXPECT_EQ(sum_of({1e-45F, -7.25F, 1e-45F, 7.25F}), 2 * 1e-45F);
  EXPECT_EQ(sum_of({-0x1p40F, 0x1p17F}), -0x1p40F + 0x1p17F);
  EXPECT_EQ(sum_of({3e38F, 3e38F}), infinity);
  EXPECT_EQ(sum_of({1, -infinity}), -infinity);
  EXPECT_TRUE(std::isnan(sum_of({infinity, -infinity})));
  EXPECT_TRUE(std::isnan(sum_of({nan, 1})));
}

TEST(Reductions, SeeEachElementOnceUnderEverySchedule) {
  const auto whole = [](Index i, Index j) { return static_cast<f32>((i * 5 + j * j) % 7 - 3); };
  const TestMatrix a = TestMatrix(37, 90).fill(whole);
  const TestMatrix b = TestMatrix(90, 600, DType::f32, Form::columns).fill(whole);
  for (const auto& schedule : schedule::Auto::schedules) {
    const TestMatrix out(37, 600);
    std::vector<f32> squares(37, nan);
    std::vector<f32> largest(600, nan);
    f32 least = nan;
    const auto tree =
        reduce_columns(reduce(acc, array(&least, {1}), Reduction::min), largest, Reduction::max) +
        0 * reduce_rows(acc * acc, squares);
    ShuffledExecutor executor(5);
    const Reducing gemm(
        {{&executor}, {.schedule = schedule.name(), .block = GemmShape{12, 112, 32}}});
    ASSERT_OK(gemm.run(a.matrix(), b.matrix(), out.matrix(), tree));
    ASSERT_TRUE(is_product(out, a, b));

    std::vector<f32> exact_largest(600, -infinity);
    f32 exact_least = infinity;
    for (Index row = 0; row < 37; ++row) {
      double sum = 0;
      for (Index column = 0; column < 600; ++column) {
        const auto value = static_cast<f32>(out(row, column));
        sum += value * value;
        detail::nth(exact_largest, column) = std::max(detail::nth(exact_largest, column), value);
        exact_least = std::min(exact_least, value);
      }
      EXPECT_NEAR(detail::nth(squares, row), sum, 2e-7 * sum) << schedule.name();
    }
    EXPECT_EQ(largest, exact_largest) << schedule.name();
    EXPECT_EQ(least, exact_least) << schedule.name();
  }
}

TEST(Reductions, ReadTheOutputBeforeItIsWritten) {
  const auto ones = [](Index, Index) { return 1.0F; };
  const TestMatrix a = TestMatrix(2, 3).fill(ones);
  const TestMatrix b = TestMatrix(3, 4).fill(ones);
  const TestMatrix out = TestMatrix(2, 4).fill(ones);
  std::vector<f32> sums(2);
  ASSERT_OK(Reducing().run(a.matrix(), b.matrix(), out.matrix(),
                           reduce_rows(acc + load(out.matrix()), sums)));
  EXPECT_EQ(sums, std::vector<f32>(2, 16));
  EXPECT_EQ(out(1, 3), 4);
}

TEST(Reductions, ServeAnFfnAndATileProgram) {
  const auto ones = [](Index, Index) { return 1.0F; };
  const TestMatrix x = TestMatrix(3, 4).fill(ones);
  const TestMatrix w = TestMatrix(4, 4).fill(ones);
  const TestMatrix out(3, 4);
  std::vector<f32> sums(3);
  const auto tree = reduce_rows(acc, sums);
  ASSERT_OK(Ffn<f32>::with<Targets<arch::Portable>>().run(x.matrix(), {w.matrix(), w.matrix()},
                                                          out.matrix(), relu(acc), tree));
  EXPECT_EQ(sums, std::vector<f32>(3, 64));

  const auto program = [&] {
    return launch<Targets<arch::Portable>>(
        {.columns = {4, 1}}, [&](auto& worker, const Item& item) {
          worker.store(view(out.matrix()).columns(item.columns), worker.tile(3, 1, 2), tree);
        });
  };
  EXPECT_TRUE(fails_with(program(), "within tw::with_reductions"));
  const auto throwing = []() -> Status { throw std::runtime_error("stopped"); };
  EXPECT_THROW(static_cast<void>(with_reductions(tree, false, throwing)), std::runtime_error);
  EXPECT_TRUE(fails_with(program(), "within tw::with_reductions"));
  ASSERT_OK(with_reductions(tree, false, program));
  EXPECT_EQ(sums, std::vector<f32>(3, 8));
}

TEST(Reductions, AreRefusedBeforeAnyWrite) {
  const TestMatrix a = TestMatrix(2, 3).randomize(1);
  const TestMatrix b = TestMatrix(3, 4).randomize(2);
  const TestMatrix out(2, 4);
  const TestMatrix three(3, 1);
  const auto run = [&](const AnyOutput& to) {
    return Reducing().run(a.matrix(), b.matrix(), out.matrix(), reduce(acc, to, Reduction::sum));
  };
  EXPECT_TRUE(fails_with(run(three.array()), "it must broadcast to"));
  EXPECT_TRUE(fails_with(run(out.slice({0, 2}, {0, 1}).array()), "overlaps out"));
  EXPECT_EQ(out.written() + three.written(), 0);
}

}  // namespace
}  // namespace tilewright::test
