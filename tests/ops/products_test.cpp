// Random products through the ready operators, which reach every path of the layers below.

#include "support/draws.hpp"
#include "support/targets.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::test {
namespace {

class Products : public ::testing::TestWithParam<std::tuple<Isa, std::string>> {
 protected:
  /// Calls `check` for each pair of operand types, several times over.
  void repeat(unsigned trials, const std::function<void(Draws&, GemmShape, DType, DType)>& check) {
    for (unsigned trial = 0; trial < trials && !HasFailure(); ++trial) {
      Draws draws(trial);
      const GemmShape shape = draws.shape();
      pool_.resize(draws.among(std::array{1, 2, 5}));
      SCOPED_TRACE(::testing::Message()
                   << "trial " << trial << ": " << shape.m << "x" << shape.n << "x" << shape.k);
      check(draws, shape, all_dtypes[trial % 3], all_dtypes[trial / 3 % 3]);
    }
  }

  ops::Execution execution() {
    return {.context = {&pool_, std::get<0>(GetParam())},
            .choice = {.pipeline = std::get<1>(GetParam())}};
  }

 private:
  ThreadPool pool_{1};
};

INSTANTIATE_TEST_SUITE_P(Ops, Products,
                         ::testing::Combine(::testing::ValuesIn(float_isas()),
                                            ::testing::Values("auto", "small", "few_rows",
                                                              "resident_a", "preload",
                                                              "preload_async")),
                         [](const auto& test) {
                           return std::string(name_of(std::get<0>(test.param))) + "_" +
                                  std::get<1>(test.param);
                         });

TEST_P(Products, OfAnyTypesAndStrides) {
  repeat(180, [&](Draws& draws, GemmShape shape, DType a_type, DType b_type) {
    const TestMatrix a = draws.random(shape.m, shape.k, a_type);
    const TestMatrix b = draws.random(shape.k, shape.n, b_type);
    const TestMatrix out =
        draws.matrix(shape.m, shape.n, draws.among(std::array{DType::f32, a_type}));
    ASSERT_OK(ops::matmul(a.array(), b.array(), out.array(), {.execution = execution()}));
    EXPECT_TRUE(is_product(out, a, b));
  });
}

TEST_P(Products, WithPackedWeightsAndAFusedEpilogue) {
  repeat(72, [&](Draws& draws, GemmShape shape, DType a_type, DType b_type) {
    const TestMatrix x = draws.random(shape.m, shape.k, a_type);
    const TestMatrix b = draws.random(shape.k, shape.n, b_type);
    const TestMatrix bias = draws.random(1, shape.n, b_type);
    const TestMatrix residual = draws.random(shape.m, shape.n, a_type);
    const TestMatrix out = draws.matrix(shape.m, shape.n, draws.among(all_dtypes));
    const Result<ops::Weights> packed = ops::pack(b.array().transposed(), execution().context);
    const auto w =
        draws.among(std::array<ops::LinearWeights, 3>{*packed, *packed, b.array().transposed()});
    ASSERT_OK(ops::linear(x.array(), w, out.array(),
                          {.bias = bias.array(),
                           .activation = ops::Activation::relu,
                           .residual = residual.array(),
                           .execution = execution()}));
    EXPECT_TRUE(matches(out, [&](Index i, Index j) {
      const auto [sum, tolerance] = product_at(x, b, i, j);
      return Expected{std::max(sum + bias(0, j), 0.0) + residual(i, j),
                      tolerance + 0x1p-24 * std::abs(sum + bias(0, j))};
    }));
  });
}

TEST_P(Products, OfTwoOperandsAtOnce) {
  epilogue::Program difference;
  difference.call(subtract, difference.accumulator(0), difference.accumulator(1));
  repeat(36, [&](Draws& draws, GemmShape shape, DType a_type, DType b_type) {
    const TestMatrix x = draws.random(shape.m, shape.k, a_type);
    const std::array b{draws.random(shape.k, shape.n, b_type),
                       draws.random(shape.k, shape.n, b_type)};
    const std::array packed{ops::pack(b[0].array().transposed()),
                            ops::pack(b[1].array().transposed())};
    const bool use_packed = draws.among(std::array{true, false});
    const auto w = [&](std::size_t i) {
      return use_packed ? ops::LinearWeights(*packed[i]) : b[i].array().transposed();
    };
    const TestMatrix out = draws.matrix(shape.m, shape.n, DType::f32);
    ASSERT_OK(ops::linear(x.array(), w(0), out.array(),
                          {.epilogue = &difference, .second_w = w(1), .execution = execution()}));
    EXPECT_TRUE(matches(out, [&](Index i, Index j) {
      const Expected first = product_at(x, b[0], i, j);
      const Expected second = product_at(x, b[1], i, j);
      return Expected{first.value - second.value, first.tolerance + second.tolerance};
    }));
  });
}

TEST_P(Products, WithAFewRowsOrColumnsPastAWholePanel) {
  constexpr Index depth = 517;
  for (Index size = 49; size <= 55; ++size) {
    const DType dtype = all_dtypes[static_cast<std::size_t>(size % 3)];
    const TestMatrix a = TestMatrix(size, depth, dtype).randomize(1);
    const TestMatrix b = TestMatrix(depth, 80 + size, dtype, Form::columns).randomize(2);
    const TestMatrix out(size, b.columns(), size % 2 == 0 ? DType::f32 : dtype);
    ASSERT_OK(ops::matmul(a.array(), b.array(), out.array(), {.execution = execution()}));
    EXPECT_TRUE(is_product(out, a, b)) << size;
  }
}

TEST_P(Products, ThatAreBatchInvariantSumALastRowAsTheOthers) {
  const TestMatrix a = TestMatrix(49, 517).randomize(1);
  const TestMatrix b = TestMatrix(517, 113, DType::f32, Form::columns).randomize(2);
  const TestMatrix all(49, 113);
  const TestMatrix last(1, 113);
  ops::Execution invariant = execution();
  invariant.context.batch_invariant = true;
  ASSERT_OK(ops::matmul(a.array(), b.array(), all.array(), {.execution = invariant}));
  ASSERT_OK(ops::matmul(array(a.matrix().address(48, 0), {1, 517}), b.array(), last.array(),
                        {.execution = invariant}));
  for (Index j = 0; j < 113; ++j) EXPECT_EQ(all(48, j), last(0, j)) << j;
}

TEST_P(Products, OfAFewRowsAndDeepPackedWeights) {
  for (const DType dtype : all_dtypes) {
    const TestMatrix x = TestMatrix(3, 2051, dtype).randomize(1);
    const TestMatrix b = TestMatrix(2051, 150, dtype).randomize(2);
    const TestMatrix out(3, 150);
    const Result<ops::Weights> packed = ops::pack(b.array().transposed());
    ASSERT_OK(ops::linear(x.array(), *packed, out.array(), {.execution = execution()}));
    EXPECT_TRUE(is_product(out, x, b)) << name_of(dtype);
  }
}

TEST_P(Products, InBatchesThatBroadcast) {
  const TestMatrix a = TestMatrix(2 * 19, 23).randomize(1);
  const TestMatrix b = TestMatrix(23, 3 * 70, DType::bf16, Form::columns).randomize(2);
  const TestMatrix out(2 * 19, 3 * 70);
  const auto left = array(a.matrix().data(), {2, 1, 19, 23});
  const auto right = array(b.matrix<bf16>().data(), {3, 23, 70}, {70 * 23, 1, 23});
  const auto result = array(out.matrix().data(), {2, 3, 19, 70}, {19 * 210, 70, 210, 1});
  ASSERT_OK(ops::matmul(left, right, result, {.execution = execution()}));
  EXPECT_TRUE(is_product(out, a, b));
}

/// Small whole numbers make the sums exact, and rank-one operands make them quick to know.
TEST_P(Products, ThatCrossSeveralBlocksOnEveryAxis) {
  for (const GemmShape shape : {GemmShape{27, 1100, 1100}, {270, 70, 1100}, {3, 150, 17000}}) {
    const auto down = [](Index i) { return static_cast<f32>(i % 7 - 3); };
    const auto along = [](Index k) { return static_cast<f32>(k % 5 - 1); };
    double depth_sum = 0;
    for (Index k = 0; k < shape.k; ++k) depth_sum += along(k) * down(k);
    const TestMatrix a =
        TestMatrix(shape.m, shape.k).fill([&](Index i, Index k) { return down(i) * along(k); });
    for (const Form form : {Form::rows, Form::columns}) {
      const TestMatrix b =
          TestMatrix(shape.k, shape.n, DType::f32, form).fill([&](Index k, Index j) {
            return down(k) * along(j);
          });
      const TestMatrix out(shape.m, shape.n);
      ASSERT_OK(
          ops::matmul(a.array(), b.array(), out.array(), {.alpha = 2, .execution = execution()}));
      EXPECT_TRUE(matches(
          out, [&](Index i, Index j) { return Expected{2 * down(i) * depth_sum * along(j)}; }));
    }
  }
}

}  // namespace
}  // namespace tilewright::test
