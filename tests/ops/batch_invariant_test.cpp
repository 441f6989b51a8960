// In batch-invariant mode a row has the same bits alone, on other workers, and beside other rows,
// though each of those takes another multiply or another schedule.

#include "support/attention.hpp"
#include "support/targets.hpp"
#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/formats.hpp"

namespace tilewright::test {
namespace {

class BatchInvariant : public ::testing::TestWithParam<Isa> {
 protected:
  static Context context() {
    return {.isa = GetParam(), .batch_invariant = true, .fast_math = true};
  }

  /// `run(rows, workers, out)` computes some last rows of [rows, columns].
  static void expect_same_bits(Index rows, Index columns,
                               const std::function<Status(Range, Index, AnyOutput)>& run) {
    const TestMatrix all(rows, columns);
    ASSERT_OK(run({0, rows}, 1, all.array()));
    for (const auto& [count, workers] : {std::pair(1, 4), {2, 3}, {5, 2}}) {
      const TestMatrix last(count, columns);
      ASSERT_OK(run({rows - count, count}, workers, last.array()));
      EXPECT_TRUE(matches(last,
                          [&, count = count](Index row, Index column) {
                            return Expected{all(rows - count + row, column)};
                          }))
          << count << " rows";
    }
  }

  static ops::Weights weights(std::string_view format, Index n, Index k) {
    const TestMatrix values = TestMatrix(n, k, DType::bf16).randomize(2);
    return *(format == "bf16" ? ops::pack(values.array()) : ops::quantize(values.array(), format));
  }
};

INSTANTIATE_TEST_SUITE_P(Ops, BatchInvariant, ::testing::ValuesIn(float_isas()),
                         [](const auto& test) {
                           return std::string(name_of(test.param)) + "_auto";
                         });

TEST_P(BatchInvariant, LinearInEveryKindOfFormat) {
  const TestMatrix x = TestMatrix(34, 160).randomize(1);
  for (const std::string_view format : {"bf16", "q4_0", "fp8"}) {
    SCOPED_TRACE(format);
    const ops::Weights w = weights(format, 20, 160);
    expect_same_bits(x.rows(), w.n(), [&](Range rows, Index workers, const AnyOutput& out) {
      const Choice choice{.block = GemmShape{rows.size, 16, 32 * workers}, .workers = workers};
      return ops::linear(x.slice(rows, {0, x.columns()}).array(), w, out,
                         {.execution = {context(), choice}});
    });
  }
}

TEST_P(BatchInvariant, FfnWhoseStepsAreDealtOrShared) {
  const TestMatrix x = TestMatrix(9, 16).randomize(1);
  const ops::Weights up = weights("bf16", 1000, 16);
  const ops::Weights down = weights("bf16", 16, 1000);
  expect_same_bits(x.rows(), down.n(), [&](Range rows, Index workers, const AnyOutput& out) {
    return ops::ffn(x.slice(rows, {0, x.columns()}).array(), {up, down}, out,
                    {.context = context(), .choice = {.workers = workers}});
  });
}

TEST_P(BatchInvariant, AttentionThatIsStreamedAndCutIntoSegments) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    Head head(dtype, 14, 1100, 8, 8);
    head.key = TestMatrix(1100, 8, dtype, Form::columns).randomize(2);
    expect_same_bits(14, 8, [&](Range rows, Index workers, const AnyOutput& out) {
      return ops::attention(head.query.slice(rows, {0, 8}).array(), head.key.array(),
                            head.value.array(), out,
                            {.causal = true,
                             .align = attention::Align::bottom_right,
                             .context = context(),
                             .choice = {.workers = workers}});
    });
  }
}

}  // namespace
}  // namespace tilewright::test
