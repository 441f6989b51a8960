// Every schedule with every pipeline, on blocks small enough to be cut many ways.

#include "support/draws.hpp"
#include "support/executors.hpp"
#include "support/targets.hpp"
#include "tilewright/block/modifiers.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::test {
namespace {

bool same_bits(const TestMatrix& first, Index first_row, const TestMatrix& second) {
  for (Index i = 0; i < second.rows(); ++i) {
    for (Index j = 0; j < second.columns(); ++j) {
      if (first(first_row + i, j) != second(i, j)) return false;
    }
  }
  return true;
}

class Schedules : public ::testing::TestWithParam<std::tuple<Isa, std::string>> {};

INSTANTIATE_TEST_SUITE_P(Ops, Schedules,
                         ::testing::Combine(::testing::ValuesIn(float_isas()),
                                            ::testing::Values("data_parallel", "split_k",
                                                              "tail_split_k", "stream_k",
                                                              "single_core_split_k")),
                         [](const auto& test) {
                           return std::string(name_of(std::get<0>(test.param))) + "_" +
                                  std::get<1>(test.param);
                         });

TEST_P(Schedules, AreRightAndGiveTheSameBitsInAnyOrder) {
  const auto& pipelines = pipeline::Auto::pipelines;
  ThreadPool pool(4);
  ShuffledExecutor shuffled(1);
  SerialExecutor serial;
  epilogue::Program difference;
  difference.call(subtract, difference.accumulator(0), difference.accumulator(1));

  for (unsigned trial = 0; trial < 12 * pipelines.size() && !HasFailure(); ++trial) {
    Draws draws(trial);
    const GemmShape shape{draws.up_to(30), draws.up_to(70), draws.up_to(90)};
    const Choice choice{
        .pipeline = pipelines[trial % pipelines.size()].name(),
        .schedule = std::get<1>(GetParam()),
        .block = GemmShape{draws.up_to(20), 16 * draws.up_to(3), 2 * draws.up_to(16)},
        .workers = draws.up_to(draws.among(std::array{4, 20, 256}))};
    SCOPED_TRACE(::testing::Message() << "trial " << trial << ", " << choice.pipeline);
    const DType b_type = draws.among(all_dtypes);
    const TestMatrix x = draws.random(shape.m, shape.k, draws.among(all_dtypes));
    const std::array b{draws.random(shape.k, shape.n, b_type),
                       draws.random(shape.k, shape.n, b_type)};
    const std::array packed{ops::pack(b[0].array().transposed()),
                            ops::pack(b[1].array().transposed())};
    const bool use_packed = draws.up_to(3) == 1;
    const auto w = [&](std::size_t i) {
      return use_packed ? ops::LinearWeights(*packed[i]) : b[i].array().transposed();
    };

    // The bare product, one with a bias and an activation, or the difference of two.
    const Index kind = draws.up_to(3);
    const TestMatrix bias = draws.random(1, shape.n, DType::f32);
    const DType out_type = kind == 1 ? DType::f32 : draws.among(all_dtypes);
    const auto run_on = [&](Executor& executor) {
      ops::LinearOptions options{.execution = {{&executor, std::get<0>(GetParam())}, choice}};
      if (kind == 2)
        std::tie(options.bias, options.activation) = std::pair(bias.array(), ops::Activation::relu);
      if (kind == 3) std::tie(options.epilogue, options.second_w) = std::pair(&difference, w(1));
      TestMatrix out(shape.m, shape.n, out_type, Form::padded_rows);
      EXPECT_OK(ops::linear(x.array(), w(0), out.array(), options));
      return out;
    };

    const TestMatrix out = run_on(pool);
    EXPECT_TRUE(matches(out, [&](Index i, Index j) {
      const auto [sum, tolerance] = product_at(x, b[0], i, j);
      if (kind == 1) return Expected{sum, tolerance};
      if (kind == 2) return Expected{std::max(sum + bias(0, j), 0.0), tolerance};
      const Expected second = product_at(x, b[1], i, j);
      return Expected{sum - second.value, tolerance + second.tolerance};
    }));
    EXPECT_TRUE(same_bits(out, 0, run_on(shuffled)));
    EXPECT_TRUE(same_bits(out, 0, run_on(serial)));
  }
}

/// So many rows that a wide tile takes a widened copy of the weights.
TEST_P(Schedules, AreRightForManyRowsOfPacked16BitWeights) {
  ThreadPool pool(3);
  epilogue::Program second;
  second.accumulator(1);
  Draws draws(1);
  for (const char* pipeline : {"preload", "pingpong", "preload_async", "shuffle_k", "padded"}) {
    SCOPED_TRACE(pipeline);
    const TestMatrix x = draws.random(163, 43, draws.among(all_dtypes));
    const TestMatrix b = draws.random(43, 55, draws.among(std::array{DType::bf16, DType::f16}));
    const Result<ops::Weights> w = ops::pack(b.array().transposed());
    const Result<ops::Weights> other = ops::pack(draws.random(55, 43, b.array().dtype()).array());
    ops::LinearOptions options{
        .execution = {{&pool, std::get<0>(GetParam())},
                      {pipeline, std::get<1>(GetParam()), {{48, 32, 16}}, {}, 5}}};
    const bool paired = draws.one_in(2);
    if (paired)
      std::tie(options.epilogue, options.second_w) = std::pair(&second, ops::LinearWeights(*w));
    const TestMatrix out(163, 55);
    ASSERT_OK(ops::linear(x.array(), paired ? *other : *w, out.array(), options));
    EXPECT_TRUE(is_product(out, x, b));
  }
}

TEST(BatchInvariance, ARowsBitsDependOnNeitherOtherRowsNorThreads) {
  for (const Isa isa : float_isas()) {
    for (unsigned trial = 0; trial < 12 && !HasFailure(); ++trial) {
      SCOPED_TRACE(::testing::Message() << name_of(isa) << ", trial " << trial);
      Draws draws(trial);
      const GemmShape shape =
          draws.among(std::array<GemmShape, 3>{{{170, 21, 41}, {35, 9, 1201}, {37, 150, 70}}});
      const TestMatrix x = draws.random(shape.m, shape.k, all_dtypes[trial % 3]);
      const TestMatrix w =
          draws.random(shape.n, shape.k, all_dtypes[trial % 4 == 3 ? 0 : trial % 3]);
      const Result<ops::Weights> packed = ops::pack(w.array());
      const auto weights = trial < 3 ? ops::LinearWeights(*packed) : w.array();
      const auto multiply = [&](Range rows, int threads) {
        ShuffledExecutor executor(threads);
        TestMatrix out(rows.size, shape.n);
        x.array().visit({{}, rows, {0, shape.k}}, [&](const auto& part) {
          EXPECT_OK(ops::linear(
              part, weights, out.array(),
              {.activation = trial % 2 == 0 ? ops::Activation::none : ops::Activation::gelu,
               .execution = {{&executor, isa, true}}}));
        });
        return out;
      };
      const TestMatrix all = multiply({0, shape.m}, 3);
      for (const Index rows : {1, 2, 5, 18}) {
        EXPECT_TRUE(same_bits(all, 11, multiply({11, rows}, draws.among(std::array{1, 2, 64}))))
            << rows;
      }
    }
  }
}

}  // namespace
}  // namespace tilewright::test
