#include "support/matrix.hpp"
#include "support/targets.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"

namespace tilewright::test {
namespace {

using epilogue::Program;

/// Applies epilogues to finished sums, in tiles of several shapes and on every target.
class Epilogues : public ::testing::Test {
 protected:
  static constexpr Index m = 11;
  static constexpr Index n = 301;

  template <class E>
  void expect_gives(const E& epilogue, const std::function<double(Index, Index)>& value) const {
    for_each_target([&]<class Target>(Target) {
      const TestMatrix out(m, n, DType::f32, Form::padded_rows);
      const epilogue::Tile whole{{as_row_major(first.matrix()), as_row_major(second.matrix())},
                                 {{}, {0, m}, {0, n}}};
      for (const Range rows : {Range{0, 1}, Range{1, m - 1}}) {
        for (const Range columns : {Range{0, 19}, Range{19, n - 19}}) {
          epilogue.template apply<arch::Plain<Target>>(whole.slice(rows, columns),
                                                       out.array().as<f32>());
        }
      }
      EXPECT_TRUE(matches(out, [&](Index i, Index j) { return Expected{value(i, j), 1e-6}; }));
    });
  }

  TestMatrix first = TestMatrix(m, n).randomize(1);
  TestMatrix second = TestMatrix(m, n).randomize(2);
  TestMatrix residual = TestMatrix(m, n, DType::bf16, Form::columns).randomize(3);
  TestMatrix bias = TestMatrix(1, n, DType::f16).randomize(4);
  TestMatrix scale = TestMatrix(1, m).randomize(5);
};

TEST_F(Epilogues, LeavesBroadcastAlongTheirAxes) {
  const std::span<const f32> scales(scale.matrix().data(), m);
  const auto biases = array(bias.matrix<f16>().data(), {n});
  expect_gives(
      acc * per_row(scales) + per_column(biases) - load(residual.matrix<bf16>()) / scalar(4),
      [&](Index i, Index j) {
        return first(i, j) * scale(0, i) + bias(0, j) - residual(i, j) / 4;
      });
}

TEST_F(Epilogues, TwoProductsAreGated) {
  expect_gives(tw::silu(acc) * acc2, [&](Index i, Index j) {
    return first(i, j) / (1 + std::exp(-first(i, j))) * second(i, j);
  });
}

TEST_F(Epilogues, ALambdaRunsOnVectors) {
  const auto mish = [](const auto& x) { return x * tw::tanh(tw::log1p(tw::exp(x))); };
  expect_gives(map(acc + 0.5, mish), [&](Index i, Index j) {
    const double x = first(i, j) + 0.5;
    return x * std::tanh(std::log1p(std::exp(x)));
  });
  const auto leaky = [](const auto& x, const auto& y) {
    return tw::where(x > 0, x, 0.1 * tw::maximum(x, y));
  };
  expect_gives(map(acc, acc2, leaky), [&](Index i, Index j) {
    return first(i, j) > 0 ? first(i, j) : 0.1 * std::max(first(i, j), second(i, j));
  });
}

TEST_F(Epilogues, AStorePassesItsValueOnUnroundedAndACastRounds) {
  const TestMatrix kept(m, n, DType::bf16, Form::scattered);
  expect_gives(store(-acc, kept.matrix<bf16>()) + cast<bf16>(acc), [&](Index i, Index j) {
    return f32(bf16(static_cast<f32>(first(i, j)))) - first(i, j);
  });
  EXPECT_TRUE(matches(kept, [&](Index i, Index j) { return Expected{-first(i, j)}; }));
}

TEST_F(Epilogues, AProgramComputesWhatTheTreeWould) {
  const TestMatrix kept(m, n, DType::f16);
  Program program;
  const auto sum = program.call(add, program.accumulator(), program.load(bias.array()));
  const auto gate = program.call(relu, program.store(sum, kept.array()));
  program.call(subtract, program.call(multiply, gate, program.accumulator(1)),
               program.load(residual.array()));
  ASSERT_OK(program.status());
  expect_gives(program, [&](Index i, Index j) {
    return std::max(first(i, j) + bias(0, j), 0.0) * second(i, j) - residual(i, j);
  });
  EXPECT_TRUE(matches(kept, [&](Index i, Index j) {
    return Expected{first(i, j) + bias(0, j), 1e-6};
  }));
}

TEST_F(Epilogues, TheLongestProgramFitsItsScratchMemory) {
  Program program;
  auto value = program.accumulator();
  for (std::size_t i = 1; i < Program::max_steps; ++i) value = program.call(negative, value);
  ASSERT_OK(program.status());
  expect_gives(program, [&](Index i, Index j) { return -first(i, j); });
  program.call(negative, value);
  EXPECT_TRUE(fails_with(program.status(), "more than 64 steps"));
}

TEST_F(Epilogues, AChainedProgramTakesTheResultSoFar) {
  Program twice;
  twice.call(multiply, twice.accumulator(), twice.scalar(2));
  Program program;
  program.call(tw::abs, program.accumulator());
  program.then(twice);
  expect_gives(program, [&](Index i, Index j) { return 2 * std::abs(first(i, j)); });
}

TEST(Program, KeepsItsFirstMistake) {
  const auto mistake = [](const auto& build) {
    Program program;
    build(program);
    program.accumulator(7);
    return Status(program.status());
  };
  EXPECT_TRUE(fails_with(mistake([](Program& p) { p.call("cosh", {}); }), "'cosh'"));
  EXPECT_TRUE(fails_with(mistake([](Program& p) { p.call("add", {}); }), "it takes 2"));
  EXPECT_TRUE(
      fails_with(mistake([](Program& p) { p.call(relu, Program::Value{3}); }), "not a Value"));
  EXPECT_TRUE(fails_with(mistake([](Program&) {}), "number 7"));
}

}  // namespace
}  // namespace tilewright::test
