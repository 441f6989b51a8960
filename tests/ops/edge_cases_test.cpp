// The faults that libraries like this one are known for, on every target and pipeline.

#include "support/matrix.hpp"
#include "support/targets.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::test {
namespace {

void everywhere(const std::function<void(const ops::Execution&)>& check) {
  for (const Isa isa : float_isas()) {
    for (const char* pipeline : {"small", "few_rows", "resident_a", "preload", "pingpong"}) {
      SCOPED_TRACE(::testing::Message() << name_of(isa) << ", " << pipeline);
      check({{.isa = isa}, {pipeline}});
    }
    for (const auto& [pipeline, schedule] : {std::pair("preload_async", "stream_k"),
                                             {"shuffle_k", "split_k"},
                                             {"padded", "single_core_split_k"}}) {
      SCOPED_TRACE(::testing::Message() << name_of(isa) << ", " << schedule);
      check({{.isa = isa}, {pipeline, schedule, GemmShape{12, 32, 16}, {}, 7}});
    }
  }
}

class EdgeCases : public ::testing::Test {
 protected:
  TestMatrix a = TestMatrix(19, 150).randomize(1);
  TestMatrix b = TestMatrix(150, 37, DType::f32, Form::columns).randomize(2);
};

TEST_F(EdgeCases, BetaOfZeroIgnoresNanInC) {
  everywhere([&](const ops::Execution& execution) {
    const TestMatrix out(19, 37);
    ASSERT_OK(ops::matmul(a.array(), b.array(), out.array(),
                          {.c = out.array(), .beta = 0, .execution = execution}));
    EXPECT_TRUE(is_product(out, a, b));
  });
}

TEST_F(EdgeCases, AnEmptyKGivesTheBiasOrZeros) {
  const TestMatrix bias = TestMatrix(1, 37).randomize(3);
  everywhere([&](const ops::Execution& execution) {
    for (const DType dtype : all_dtypes) {
      const TestMatrix x(19, 0, dtype);
      const TestMatrix w(37, 0, dtype);
      const TestMatrix zeros(19, 37);
      ASSERT_OK(ops::linear(x.array(), w.array(), zeros.array(), {.execution = execution}));
      EXPECT_TRUE(matches(zeros, [](Index, Index) { return Expected{}; }));
      const TestMatrix out(19, 37);
      ASSERT_OK(ops::linear(x.array(), *ops::pack(w.array()), out.array(),
                            {.bias = bias.array(), .execution = execution}));
      EXPECT_TRUE(matches(out, [&](Index, Index j) { return Expected{bias(0, j)}; }));
    }
  });
}

TEST_F(EdgeCases, AnEmptyResultTouchesNothing) {
  everywhere([&](const ops::Execution& execution) {
    f32* const null = nullptr;
    const ops::MatmulOptions options{.execution = execution};
    EXPECT_OK(ops::matmul(array(null, {0, 150}), b.array(), array(null, {0, 37}), options));
    EXPECT_OK(ops::matmul(a.array(), array(null, {150, 0}), array(null, {19, 0}), options));
    EXPECT_OK(ops::matmul(a.array(), array(null, {0, 150, 37}), array(null, {0, 19, 37}), options));
  });
}

TEST_F(EdgeCases, BroadcastOperandsGiveWhatTheirCopiesWould) {
  const auto one_row = array(a.matrix().data(), {19, 150}, {0, 1});
  const auto one_column = array(b.matrix().data(), {150, 37}, {1, 0});
  const auto one_value = array(b.matrix().data(), {150, 37}, {0, 0});
  const TestMatrix constant =
      TestMatrix(150, 1).fill([&](Index, Index) { return static_cast<f32>(b(0, 0)); });
  everywhere([&](const ops::Execution& execution) {
    const TestMatrix out(19, 37);
    ASSERT_OK(ops::matmul(one_row, one_column, out.array(), {.execution = execution}));
    EXPECT_TRUE(matches(out, [&](Index, Index) { return product_at(a, b, 0, 0); }));
    ASSERT_OK(ops::matmul(a.array(), one_value, out.array(), {.execution = execution}));
    EXPECT_TRUE(matches(out, [&](Index i, Index) { return product_at(a, constant, i, 0); }));
  });
}

TEST_F(EdgeCases, OutMayBeCOrTheResidual) {
  const TestMatrix before = TestMatrix(19, 37).randomize(3);
  const auto sum = [&](Index i, Index j) {
    const Expected product = product_at(a, b, i, j);
    return Expected{product.value + before(i, j), product.tolerance};
  };
  everywhere([&](const ops::Execution& execution) {
    TestMatrix out = TestMatrix(19, 37).randomize(3);
    ASSERT_OK(
        ops::matmul(a.array(), b.array(), out.array(), {.c = out.array(), .execution = execution}));
    EXPECT_TRUE(matches(out, sum));
    out.randomize(3);
    ASSERT_OK(ops::linear(a.array(), b.array().transposed(), out.array(),
                          {.residual = out.array(), .execution = execution}));
    EXPECT_TRUE(matches(out, sum));
  });
}

TEST_F(EdgeCases, OutMayNotOverlapAnOperand) {
  const double kept = a(0, 0);
  EXPECT_TRUE(fails_with(ops::matmul(a.array(), b.array(), a.matrix().slice_columns({0, 37})),
                         "out overlaps a"));
  EXPECT_TRUE(fails_with(ops::matmul(a.array(), b.array(), b.matrix().slice_rows({5, 19})),
                         "out overlaps b"));
  EXPECT_EQ(a(0, 0), kept);
}

TEST_F(EdgeCases, OffsetsPast32BitsAreRight) {
  constexpr Index far = (Index{1} << 31) + 4096;
  const GuardedMemory memory((2 * far + 4096) * bytes_of<bf16>);
  const auto left = row_major(memory.data<bf16>(), 3, 3, far);
  const auto right = row_major(memory.data<bf16>() + 64, 3, 3, far);
  const auto out = row_major(memory.data<bf16>() + 128, 3, 3, far);
  for (Index i = 0; i < 9; ++i) {
    left(i / 3, i % 3) = bf16(static_cast<f32>(i));
    right(i / 3, i % 3) = bf16(i / 3 == i % 3 ? 2.0F : 0.0F);
  }
  everywhere([&](const ops::Execution& execution) {
    for (const Matrix<bf16>& b_view : {Matrix<bf16>(right), Matrix<bf16>(right.transposed())}) {
      for (Index i = 0; i < 9; ++i) out(i / 3, i % 3) = bf16(nan);
      ASSERT_OK(ops::matmul(left, b_view, out, {.c = left, .execution = execution}));
      for (Index i = 0; i < 9; ++i) EXPECT_EQ(f32(out(i / 3, i % 3)), static_cast<f32>(3 * i));
    }
  });
}

TEST_F(EdgeCases, LongSumsOfNarrowTypesAreNotRoundedOnTheWay) {
  everywhere([&](const ops::Execution& execution) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      const TestMatrix ones = TestMatrix(2, 8192, dtype).fill([](Index, Index) { return 1.0F; });
      const TestMatrix out(2, 2, dtype);
      ASSERT_OK(ops::linear(ones.array(), ones.array(), out.array(), {.execution = execution}));
      EXPECT_EQ(out(1, 1), 8192);
    }
  });
}

TEST_F(EdgeCases, NanAndInfinityStayInTheirOwnRowAndColumn) {
  const auto with_one = [](Index rows, Index columns, f32 special) {
    return TestMatrix(rows, columns, DType::bf16).fill([=](Index i, Index k) {
      return i == 4 && k == 0 ? special : 1;
    });
  };
  const TestMatrix x = with_one(9, 33, nan);  // An odd K is padded with what is not its neighbour.
  const TestMatrix w = with_one(21, 33, infinity);
  const Result<ops::Weights> packed = ops::pack(w.array());
  everywhere([&](const ops::Execution& execution) {
    for (const ops::LinearWeights& weights : {ops::LinearWeights(*packed), {w.array()}}) {
      const TestMatrix out(9, 21);
      ASSERT_OK(ops::linear(x.array(), weights, out.array(), {.execution = execution}));
      for (Index i = 0; i < Index{9} * 21; ++i) {
        const double value = out(i / 21, i % 21);
        ASSERT_TRUE(i / 21 == 4 ? std::isnan(value) : value == (i % 21 == 4 ? infinity : 33)) << i;
      }
    }
  });
}

}  // namespace
}  // namespace tilewright::test
