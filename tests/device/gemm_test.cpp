#include "support/executors.hpp"
#include "support/matrix.hpp"
#include "tilewright/runtime/openmp_executor.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright::test {
namespace {

using Mixed = Gemm<f32, bf16, f32>;

class Device : public ::testing::Test {
 protected:
  TestMatrix a = TestMatrix(53, 131).randomize(1);
  TestMatrix b = TestMatrix(131, 150, DType::bf16, Form::columns).randomize(2);
  TestMatrix out{53, 150};
  Matrix<f32> left = a.matrix();
  Matrix<bf16> right = b.matrix<bf16>();
  Matrix<f32> result = out.matrix();
};

TEST_F(Device, ACompositionRunsWithAUsersLambda) {
  using Composed = Mixed::with<pipeline::Preload>::with<schedule::StreamK<Swizzle<3>>>;
  const Composed gemm({.choice = {.block = GemmShape{12, 32, 48}, .workers = 7}});
  const TestMatrix bias = TestMatrix(1, 150).randomize(3);
  const auto twice = [](const auto& x) { return x + x; };
  ASSERT_OK(gemm.run(left, right, result, map(acc + load(bias.matrix()), twice)));
  EXPECT_TRUE(matches(out, [&](Index i, Index j) {
    const Expected sum = product_at(a, b, i, j);
    return Expected{2 * (sum.value + bias(0, j)), 2 * sum.tolerance};
  }));
  EXPECT_EQ(gemm.plan(left, right, result)->pipeline(), "preload");
  EXPECT_EQ(gemm.plan(left, right, result)->block(), (GemmShape{12, 32, 48}));
}

TEST_F(Device, EveryExecutorGivesTheSameBitsForOnePlan) {
  SerialExecutor serial;
  ShuffledExecutor shuffled(7);
  ThreadPool pool(5);
  OpenMpExecutor openmp;
  const Result<GemmPlan> plan = Mixed({.context = {&shuffled}}).plan(left, right, result);
  ASSERT_GT(plan->workers(), 1);
  ASSERT_OK(Mixed({.context = {&shuffled}}).execute(*plan, left, right, result));
  ASSERT_TRUE(is_product(out, a, b));

  for (Executor* executor : std::array<Executor*, 3>{&serial, &pool, &openmp}) {
    const TestMatrix again(53, 150);
    ASSERT_OK(Mixed({.context = {executor}}).execute(*plan, left, right, again.matrix()));
    EXPECT_TRUE(std::equal(result.data(), result.data() + 53 * 150, again.matrix().data()));
  }
}

TEST_F(Device, AWorkspaceOfTheStatedSizeIsEnoughForAnyBlock) {
  for (std::size_t pair = 0; pair < 40; ++pair) {
    const std::string_view name = pipeline::Auto::pipelines[pair / 5].name();
    const std::string_view schedule = schedule::Auto::schedules[pair % 5].name();
    for (const GemmShape block :
         {GemmShape{1, 16, 16}, {7, 48, 32}, {50, 144, 128}, {999, 1024, 1024}}) {
      const Mixed gemm({.choice = {name, schedule, block, {}, 3}});
      const Index bytes = *gemm.workspace_size(left, right, result);
      const GuardedMemory workspace(bytes);
      std::memset(workspace.data(), 0xff, static_cast<std::size_t>(bytes));
      out.fill([](Index, Index) { return nan; });
      ASSERT_OK(gemm.execute(*gemm.plan(left, right, result), left, right, result, acc,
                             {workspace.data(), static_cast<std::size_t>(bytes)}));
      EXPECT_TRUE(is_product(out, a, b)) << name << ", " << schedule << ", " << block.m;
    }
  }
}

TEST_F(Device, SumsThatStayOutOfTheOutputFitInTheWorkspace) {
  const TestMatrix w = TestMatrix(131, 150, DType::bf16).randomize(3);
  for (const auto& schedule : schedule::Auto::schedules) {
    const Mixed gemm({.choice = {"few_rows", schedule.name(), GemmShape{7, 48, 16}, {}, 3}});
    const GemmPlan plan = *gemm.plan(left, w.matrix<bf16>(), result);
    const GuardedMemory workspace(plan.workspace_bytes());
    out.fill([](Index, Index) { return nan; });
    ASSERT_OK(gemm.execute(plan, left, w.matrix<bf16>(), result, acc,
                           {workspace.data(), static_cast<std::size_t>(plan.workspace_bytes())}));
    EXPECT_TRUE(is_product(out, a, w)) << schedule.name();
  }
}

TEST_F(Device, AShallowerLastStepFitsInTheWorkspace) {
  // Panels 1024 deep are skewed, and so longer than those 1040 deep.
  const TestMatrix x = TestMatrix(2, 2064).randomize(3);
  const TestMatrix w = TestMatrix(2064, 32, DType::bf16).randomize(4);
  const TestMatrix y(2, 32);
  const Mixed gemm({.choice = {.pipeline = "preload", .block = GemmShape{2, 32, 1040}}});
  const GemmPlan plan = *gemm.plan(x.matrix(), w.matrix<bf16>(), y.matrix());
  const GuardedMemory workspace(plan.workspace_bytes());
  ASSERT_OK(gemm.execute(plan, x.matrix(), w.matrix<bf16>(), y.matrix(), acc,
                         {workspace.data(), static_cast<std::size_t>(plan.workspace_bytes())}));
  EXPECT_TRUE(is_product(y, x, w));
}

struct Given {
  static constexpr std::string_view name = "given";

  block::Blocking given;

  block::Blocking blocking(const block::Workload& /*work*/,
                           const block::Machine& /*machine*/) const {
    return given;
  }
};

TEST_F(Device, APolicyThatTheMainLoopCannotFollowIsRefused) {
  const auto check = [&](const block::Blocking& blocking, const Matrix<bf16>& operand) {
    return Mixed::with<Given>({}, {blocking}).can_implement(left, operand, result);
  };
  const TestMatrix scattered(131, 150, DType::bf16, Form::scattered);
  const block::Blocking in_place{{8, 16, 16}, 8, block::Staging::in_place};
  EXPECT_OK(check(in_place, right));
  EXPECT_TRUE(fails_with(check(in_place, scattered.matrix<bf16>()), "b has no contiguous axis"));
  EXPECT_TRUE(fails_with(check({}, right), "the block is 0x0x0"));
  EXPECT_TRUE(fails_with(check({{8, 16, 16}, 0}, right), "0 rows to a strip"));
  EXPECT_TRUE(fails_with(
      Mixed({.choice = {.swizzle = RuntimeSwizzle{0}}}).can_implement(left, right, result),
      "the swizzle's height is 0"));
}

TEST_F(Device, APlanRefusesWhatItWasNotMadeFor) {
  const Mixed gemm;
  const GemmPlan plan = *gemm.plan(left, right, result);
  const GuardedMemory memory(plan.workspace_bytes() + 64);
  const auto execute = [&](Index offset, Index bytes) {
    return gemm.execute(plan, left, right, result, acc,
                        {memory.data() + offset, static_cast<std::size_t>(bytes)});
  };
  EXPECT_TRUE(fails_with(execute(0, 64), "the workspace has 64 bytes"));
  EXPECT_TRUE(fails_with(execute(4, plan.workspace_bytes()), "not aligned"));
  EXPECT_TRUE(
      fails_with(gemm.execute(plan, left.slice_rows({0, 9}), right, result.slice_rows({0, 9})),
                 "the plan is for 1 product(s) of 53x150x131"));
  EXPECT_EQ(out.written(), 0);
}

TEST_F(Device, CanImplementNamesTheArgumentAtFault) {
  const Mixed gemm;
  EXPECT_OK(gemm.can_implement(left, right, result));
  EXPECT_TRUE(fails_with(gemm.can_implement(left, right.transposed(), result),
                         "b has shape [150, 131]; it must have 131 rows"));
  EXPECT_TRUE(
      fails_with(gemm.can_implement(left, right, result.transposed()), "out has shape [150, 53]"));
  EXPECT_TRUE(
      fails_with(gemm.can_implement(row_major<f32>(nullptr, 53, 131), right, result), "a is null"));
  EXPECT_TRUE(fails_with(gemm.can_implement(row_major(left.data(), -1, 131), right, result),
                         "no size may be negative"));
  EXPECT_TRUE(
      fails_with(gemm.can_implement(row_major(left.data(), 53, 131, Index{1} << 60), right, result),
                 "within 2^52"));
  EXPECT_TRUE(fails_with(gemm.can_implement(left, right, row_major(result.data(), 53, 150, 0)),
                         "out has elements that share memory"));
  EXPECT_TRUE(fails_with(Mixed({.choice = {.block = GemmShape{8, 20, 16}}})
                             .can_implement(left, *pack(right.transposed()), result),
                         "the block is 8x20x16; for packed weights"));
}

TEST_F(Device, CanImplementChecksTheEpilogue) {
  const auto check = [&](const auto& epilogue) {
    return Mixed{}.can_implement(left, right, result, epilogue);
  };
  const std::vector<f32> values(53);
  const TestMatrix extra(53, 150);
  EXPECT_OK(check(acc + per_row(values) + load(result)));
  EXPECT_TRUE(fails_with(check(acc + per_column(values)), "per_column's vector has shape [1, 53]"));
  EXPECT_TRUE(
      fails_with(check(acc + load(result.slice_rows({0, 1}))), "out overlaps the loaded matrix"));
  EXPECT_TRUE(fails_with(check(store(acc, result)), "the stored matrix overlaps out"));
  EXPECT_TRUE(fails_with(check(store(acc, extra.matrix()) + load(extra.matrix())),
                         "overlaps the loaded matrix"));
  EXPECT_TRUE(fails_with(check(acc * acc2), "reads 2 product(s), but b holds 1"));
}

}  // namespace
}  // namespace tilewright::test
