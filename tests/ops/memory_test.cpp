// What the ready operators allocate, and what they do when that fails.

#include <thread>

#include "cases/case.hpp"
#include "support/allocations.hpp"
#include "support/ranks.hpp"
#include "tilewright/ops/block_allocator.hpp"
#include "tilewright/ops/dist.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/grouped_matmul.hpp"
#include "tilewright/ops/route.hpp"

namespace tilewright::test {
namespace {

class Memory : public ::testing::Test {
 protected:
  Status multiply(const TestMatrix& out) const {
    return ops::matmul(a.array(), b.array(), out.array(),
                       {.execution = {.choice = {.pipeline = "preload"}}});
  }

  /// The process learns its caches and CPUs, and starts its threads.
  void SetUp() override {
    const TestMatrix large = TestMatrix(512, 512).randomize(3);
    ASSERT_OK(ops::pack(large.array()).status());
    ASSERT_OK(multiply(TestMatrix(20, 300)));
  }

  static void expect_ok_or_out_of_memory(const Status& status) {
    EXPECT_TRUE(status.ok() || fails_with(status, "could not allocate", StatusCode::out_of_memory))
        << status.message();
  }

  /// Each failure must leave `out` as it was.
  static Index fail_each_allocation(TestMatrix& out, const std::function<Status()>& call,
                                    const std::function<::testing::AssertionResult()>& is_right) {
    return with_each_allocation_failing(call, [&](const Status& status) {
      expect_ok_or_out_of_memory(status);
      EXPECT_TRUE(status.ok() ? is_right() : ::testing::AssertionResult(out.written() == 0));
      out.fill([](Index, Index) { return nan; });
    });
  }

  TestMatrix a = TestMatrix(20, 200).randomize(1);
  TestMatrix b = TestMatrix(200, 300, DType::f32, Form::columns).randomize(2);
};

TEST_F(Memory, ARepeatedCallAllocatesNothing) {
  const TestMatrix out(20, 300);
  const Result<ops::Weights> packed = ops::pack(b.array().transposed());
  const auto count_allocations = [&] {
    const Index before = allocations_so_far();
    const bool ok =
        multiply(out).ok() &&
        ops::grouped_matmul(std::array{ops::MatrixProduct{a.array(), b.array(), out.array()}})
            .ok() &&
        ops::matmul(a.array(), b.array(), out.array(),
                    {.execution = {.choice = {"preload_async", "stream_k"}}})
            .ok() &&
        ops::linear(a.array(), *packed, out.array(), {.activation = ops::Activation::gelu}).ok();
    return ok ? allocations_so_far() - before : -1;
  };
  const std::jthread without_a_workspace_yet([&] {
    EXPECT_GT(count_allocations(), 0);
    EXPECT_EQ(count_allocations(), 0);
  });
}

TEST_F(Memory, ASmallProductAllocatesNothingEvenTheFirstTime) {
  const TestMatrix out(8, 30, DType::bf16);
  const std::jthread without_a_workspace_yet([&] {
    const Index before = allocations_so_far();
    EXPECT_TRUE(
        ops::matmul(a.matrix().slice_rows({0, 8}), b.matrix().slice_columns({0, 30}), out.array())
            .ok());
    EXPECT_EQ(allocations_so_far(), before);
  });
}

TEST_F(Memory, AFailedAllocationInAnyOperatorIsAnErrorBeforeAWrite) {
  Index failures = 0;
  for (const Operator& subject : all_operators()) {
    for (unsigned seed = 0; !subject.distributed && seed < trials(12) && !HasFailure(); ++seed) {
      SCOPED_TRACE(::testing::Message() << subject.name << ", seed " << seed);
      Draws draws(seed);
      const auto call = subject.draw(draws);
      TestMatrix out = call->output(draws);
      failures += fail_each_allocation(
          out, [&] { return call->run(out); }, [&] { return call->gave(out); });
    }
  }
  EXPECT_GT(failures, 0);
}

TEST_F(Memory, SoIsOneForALargeWorkspace) {
  TestMatrix out(20, 300);
  EXPECT_GT(fail_each_allocation(
                out, [&] { return multiply(out); }, [&] { return is_product(out, a, b); }),
            0);

  const TestMatrix logits = TestMatrix(8, 4096).randomize(4);
  std::array<Index, 8> ids{};
  TestMatrix weights(8, 1);
  EXPECT_GT(
      fail_each_allocation(
          weights,
          [&] { return ops::route(logits.array(), row_major(ids.data(), 8, 1), weights.matrix()); },
          [&] { return matches(weights, [](Index, Index) { return Expected{1}; }); }),
      0);
}

TEST_F(Memory, SoIsOneOnARankAndTheOtherIsToldOrHasItsResult) {
  const TestMatrix x = TestMatrix(6, 200).randomize(4);
  const TestMatrix twice =
      TestMatrix(6, 200).fill([&](Index i, Index j) { return 2 * static_cast<f32>(x(i, j)); });
  const TestMatrix stacked =
      TestMatrix(12, 200).fill([&](Index i, Index j) { return static_cast<f32>(x(i % 6, j)); });
  for (const bool gathers : {false, true}) {
    bool reached = true;
    for (Index number = 0; reached && !HasFailure(); ++number) {
      SCOPED_TRACE(::testing::Message()
                   << "allocation " << number << (gathers ? " of a gather" : ""));
      on_ranks(2, {.stage_bytes = 128 << 10}, [&, gathers](comm::Team& team) {
        const TestMatrix out(gathers ? 12 : 6, 300);
        const std::function<Status()> call = [&] {
          const AnyArray w = b.array().transposed();
          return gathers ? ops::dist::all_gather_matmul(team, x.array(), w, out.array())
                         : ops::dist::matmul_all_reduce(team, x.array(), w, out.array());
        };
        const Status status =
            team.rank() == 0 ? with_failing_allocation(number, call, reached) : call();
        if (status.ok()) {
          EXPECT_TRUE(is_product(out, gathers ? stacked : twice, b));
        } else if (team.rank() == 0) {
          expect_ok_or_out_of_memory(status);
        } else {
          EXPECT_TRUE(fails_with(status, "rank 0", StatusCode::comm_error));
        }
      });
    }
  }
}

TEST_F(Memory, SoIsOneWhileWeightsArePackedOrCut) {
  const TestMatrix source = TestMatrix(17, 96).randomize(5);
  for (const std::string_view format : {"", "q4_0", "int4", "int8", "mxfp8"}) {
    SCOPED_TRACE(format);
    const auto pack_and_cut = [&]() -> Status {
      const Result<ops::Weights> whole =
          format.empty() ? ops::pack(source.array()) : ops::quantize(source.array(), format);
      TILEWRIGHT_TRY(whole.status());
      return whole->slice({1, 5}, {3, 70}).status();
    };
    EXPECT_GT(with_each_allocation_failing(pack_and_cut, expect_ok_or_out_of_memory), 1);
  }
}

TEST_F(Memory, AFailedAllocationLeavesThePoolOfBlocksAsItWas) {
  constexpr Index blocks = Index{1} << 30;
  ops::BlockAllocator pool = *ops::BlockAllocator::make(blocks, 4);
  ASSERT_OK(pool.add(0, 6).status());
  with_each_allocation_failing([&] { return pool.extend(0, 30).status(); },
                               [&](const Status& status) {
                                 expect_ok_or_out_of_memory(status);
                                 EXPECT_EQ(*pool.length(0), status.ok() ? 36 : 6);
                                 EXPECT_EQ(pool.free_blocks(), blocks - (status.ok() ? 9 : 2));
                               });
  EXPECT_TRUE(std::ranges::equal(*pool.blocks(0), std::array{0, 1, 2, 3, 4, 5, 6, 7, 8}));
}

TEST_F(Memory, PackedWeightsAreOneCopyThatOutlivesItsSource) {
  const Result<ops::Weights> packed =
      ops::pack(TestMatrix(512, 1024, DType::bf16).randomize(3).array());
  EXPECT_LE(packed->bytes(), 512 * 1024 * 2 * 101 / 100);
  const TestMatrix source = TestMatrix(512, 1024, DType::bf16).randomize(3);
  const TestMatrix out(512, 1024);
  ASSERT_OK(packed->dequantize(out.matrix()));
  EXPECT_TRUE(matches(out, [&](Index i, Index j) { return Expected{source(i, j)}; }));
}

}  // namespace
}  // namespace tilewright::test
