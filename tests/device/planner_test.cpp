#include "support/draws.hpp"
#include "tilewright/device/composition.hpp"
#include "tilewright/gemm/plan.hpp"
#include "tilewright/runtime/cpu_name.hpp"
#include "tilewright/runtime/workspace.hpp"
#include "tilewright/schedule/verify.hpp"

namespace tilewright::test {
namespace {

using block::Storage;
using detail::PlanRequest;

constexpr block::Machine narrow{DType::f32, 8, 6, 16, {32 << 10, 512 << 10, 32 << 20}, 2, 8};
constexpr block::Machine wide{DType::bf16, 32, 6, 64, {48 << 10, 2 << 20, 100 << 20, 2}, 96, 16};
const block::Machine zen = [] {
  block::Machine machine{DType::f32,      16, 6, 64, {32 << 10, 1 << 20, 32 << 20}, 2, 16,
                         Isa::avx512_bf16};
  machine.cpu = &arch::cpu_profile({"AuthenticAMD", 26, 2}, machine.lanes);
  return machine;
}();
constexpr block::Machine ice_lake{
    DType::f32, 16, 6, 64, {48 << 10, 1280 << 10, 48 << 20}, 2, 16, Isa::avx512_vnni};
constexpr block::Machine tiny{DType::f32, 4, 4, 8, {1 << 10, 4 << 10, 0, 8}, 3, 4};

TEST(CpuProfiles, FollowTheModelAndNotTheInstructionSet) {
  EXPECT_EQ(arch::cpu_profile({"GenuineIntel", 6, 85}, 16).name, "like Ice Lake");  // Cooper Lake
  EXPECT_EQ(arch::cpu_profile({"AuthenticAMD", 25, 17}, 16).name, "like Zen 4");
  EXPECT_EQ(arch::cpu_profile({"AuthenticAMD", 26, 2}, 16).name, "Zen 5");
  EXPECT_TRUE(arch::measured_streams({"AuthenticAMD", 25, 1}));
  EXPECT_FALSE(arch::measured_streams({"GenuineIntel", 6, 85}));
  EXPECT_EQ(arch::cpu_profile({"AuthenticAMD", 25, 17}, 8).name, "like Zen 3");
  const arch::CpuModel& cpu = arch::this_cpu();
  const std::string numbers =
      "(family " + std::to_string(cpu.family) + " model " + std::to_string(cpu.model) + ")";
  EXPECT_TRUE(cpu.vendor.empty() || cpu_name().ends_with(numbers)) << cpu_name() << numbers;
}

block::Workload workload(GemmShape shape, Storage b = Storage::rows) {
  return {shape, 1, 1, {DType::f32, Storage::rows}, {DType::f32, b}, true};
}

PlanRequest request(const block::Workload& work, const block::Machine& machine,
                    const Choice& choice = {}) {
  const detail::Pipelines pipelines = pipeline::Auto::pipelines;
  const detail::Schedules schedules = schedule::Auto::schedules;
  return {work,    machine,   machine.threads, *detail::Forced::of(choice, pipelines, schedules),
          nullptr, pipelines, schedules};
}

GemmPlan plan_for(const block::Workload& work, const block::Machine& machine,
                  const Choice& choice = {}) {
  return GemmPlan(*request(work, machine, choice).recipe(nullptr));
}

void for_many_workloads(
    const std::function<void(const block::Workload&, const block::Machine&)>& check) {
  Draws draws(1);
  const auto size = [&] { return draws.up_to(Index{1} << draws.up_to(14)) - 1; };
  const auto storage = [&](Index kinds) { return static_cast<Storage>(draws.up_to(kinds) - 1); };
  for (int trial = 0; trial < 3000 && !::testing::Test::HasFailure(); ++trial) {
    const block::Machine machine = draws.among(std::array{narrow, wide, tiny});
    const auto dtype = [&] {
      return machine.operand == DType::bf16 ? DType::bf16 : draws.among(all_dtypes);
    };
    const int products = trial % 5 == 0 ? 2 : 1;
    check({{size(), size(), size()},
           1 + trial % 3,
           products,
           {dtype(), storage(3)},
           {dtype(), storage(4)},
           products == 1 && trial % 2 == 0},
          machine);
  }
}

TEST(Planner, CutsOneRowOfPackedWeightsIntoWholeWideTiles) {
  for (const Index n : {576, 960, 3072})
    EXPECT_EQ(plan_for(workload({1, n, 576}, Storage::panels), narrow).block().n % 64, 0) << n;
}

TEST(Planner, PacksBRatherThanLeaveAWideTileHalfEmpty) {
  EXPECT_EQ(plan_for(workload({33, 1536, 576}, Storage::columns), zen).pipeline(), "preload");
}

TEST(Planner, LeavesADeepBUntransposedWhereShufflesAreDear) {
  for (Index m = 28; m <= 70; ++m) {
    const GemmPlan plan = plan_for(workload({m, 768, 3072}, Storage::columns), ice_lake);
    EXPECT_EQ(plan.pipeline(), "resident_a") << m;
  }
}

TEST(Planner, FillsPartOfAWideTileWhereThatRunsAtFullRate) {
  for (Index m = 21; m <= 54; ++m) {
    const GemmPlan plan = plan_for(workload({m, 2048, 2048}, Storage::columns), zen);
    EXPECT_EQ(plan.pipeline(), "resident_a") << m;
  }
}

TEST(Planner, LeavesTailColumnsOnlyWhereAVectorCostsMore) {
  const auto on = [](const block::Machine& machine) {
    return block::detail::TailColumns(workload({512, 64, 512}, Storage::columns), machine);
  };
  EXPECT_EQ(on(narrow).count(17, 512), 1);
  EXPECT_EQ(on(zen).count(33, 512), 1);
  EXPECT_EQ(on(ice_lake).count(33, 512), 0);
  for (const block::Machine& machine : {narrow, zen, ice_lake}) {
    EXPECT_EQ(on(machine).count(49, 512), 1);
    EXPECT_EQ(on(machine).count(54, 512), 6);
    EXPECT_EQ(on(machine).count(55, 512), 0);
    EXPECT_EQ(on(machine).count(49, 64), 0);
  }
}

TEST(Planner, KeepsAllOfAResidentAInOneBlock) {
  const GemmPlan plan = plan_for(workload({130, 2048, 2048}, Storage::columns), narrow);
  EXPECT_EQ(plan.pipeline(), "resident_a");
  EXPECT_EQ(plan.block().m, 130);
}

TEST(Planner, GivesAFewRowsToAMatrixUnit) {
  block::Machine machine = wide;
  machine.threads = 2;
  machine.matrix_unit_rows = 32;
  block::Workload work = workload({8, 4096, 4096}, Storage::columns);
  work.a.dtype = work.b.dtype = DType::bf16;
  EXPECT_EQ(plan_for(work, machine).pipeline(), "resident_a");
}

TEST(Planner, GivesBlocksThatTheMainLoopCanRun) {
  for (int number = -1; number < std::ssize(pipeline::Auto::pipelines); ++number) {
    const std::string_view name =
        number < 0 ? "auto" : pipeline::Auto::pipelines[static_cast<std::size_t>(number)].name();
    for_many_workloads([&](const block::Workload& work, const block::Machine& machine) {
      const auto recipe = request(work, machine, {.pipeline = name}).recipe(nullptr);
      ASSERT_OK(recipe.status()) << name;
      EXPECT_OK(block::detail::check_blocking(name, recipe->blocking, work, machine));
      EXPECT_LE(recipe->workers(), machine.threads) << name;
    });
  }
}

TEST(Planner, SmallNeedsOnlyTheStack) {
  for_many_workloads([](block::Workload work, const block::Machine& machine) {
    work.batches = 1;
    EXPECT_LE(plan_for(work, machine, {.pipeline = "small"}).workspace_bytes(),
              detail::stack_workspace_bytes);
  });
}

TEST(Planner, KeepsOnlyTheSumsOfShallowStepsOutOfTheOutput) {
  const auto scratch_for = [](Index n, Storage b) {
    const block::Workload work = workload({6, n, 4096}, b);
    return request(work, narrow, {"few_rows"}).recipe(nullptr)->scratch.bytes();
  };
  EXPECT_GT(scratch_for(4096, Storage::rows), 0);
  EXPECT_EQ(scratch_for(128, Storage::rows), 0);
  EXPECT_EQ(scratch_for(4096, Storage::columns), 0);
}

TEST(Planner, GoesByTheKindOfShape) {
  const auto chosen = [](GemmShape shape, Storage b) {
    return plan_for(workload(shape, b), narrow).pipeline();
  };
  EXPECT_EQ(chosen({16, 16, 16}, Storage::rows), "small");
  EXPECT_EQ(chosen({1, 4096, 4096}, Storage::columns), "few_rows");
  EXPECT_EQ(chosen({32, 4096, 4096}, Storage::panels), "few_rows");
  EXPECT_EQ(chosen({32, 4096, 4096}, Storage::columns), "resident_a");
  EXPECT_EQ(chosen({1024, 1024, 1024}, Storage::rows), "preload");
}

TEST(Planner, SplitsKOnlyWhereBlocksAreTooFew) {
  EXPECT_EQ(plan_for(workload({4096, 4096, 4096}), narrow).partial_sum_bytes(), 0);
  block::Workload deep = workload({16, 16, 1 << 20});
  EXPECT_GT(plan_for(deep, wide).workers(), 48);
  deep.batch_invariant = true;
  EXPECT_EQ(plan_for(deep, wide).partial_sum_bytes(), 0);
}

TEST(Planner, BlocksGrowWithTheCaches) {
  const block::Workload work = workload({8192, 8192, 8192});
  block::Machine larger = narrow;
  larger.caches.l2 *= 2;
  EXPECT_GT(plan_for(work, larger).block().n, plan_for(work, narrow).block().n);
}

/// Counts how often it is planned for.
struct Counted {
  static constexpr std::string_view name = "counted";
  static inline int calls = 0;

  static block::Blocking blocking(const block::Workload& work, const block::Machine& machine) {
    ++calls;
    return pipeline::Preload::blocking(work, machine);
  }
};

TEST(PlanCache, ChangingTokenCountsCostNeitherPlanningNorPadding) {
  const auto cache = std::make_unique<detail::PlanCache>();
  int planned = 0;
  for (int pass = 0; pass < 2; ++pass) {
    for (Index m = 1; m <= 4096; ++m) {
      PlanRequest asked = request(workload({m, 1536, 576}), narrow);
      asked.pipelines = pipeline::OneOf<Counted>::pipelines;
      const int before = Counted::calls;
      const auto recipe = asked.recipe(cache.get());
      planned += Counted::calls > before ? 1 : 0;
      ASSERT_EQ(recipe->extent_of({0, recipe->grid.rows - 1, 0, {0, 1}}).rows.end(), m);
      ASSERT_LT((recipe->grid.rows - 1) * recipe->blocking.block.m, m);
    }
    EXPECT_EQ(planned, 16 + 4 * 8);
  }
}

TEST(PlanCache, HoldsAllOfAModelsShapesAndBinsADepthThatVaries) {
  const auto cache = std::make_unique<detail::PlanCache>();
  const auto plan_all = [&](Index less) {
    const int before = Counted::calls;
    for (Index shape = 0; shape < 200; ++shape) {
      PlanRequest asked =
          request(workload({1 + shape % 16, 64 * (1 + shape / 16), 2048 - less}), narrow);
      asked.pipelines = pipeline::OneOf<Counted>::pipelines;
      asked.depth_varies = true;
      EXPECT_OK(asked.recipe(cache.get()).status());
    }
    return Counted::calls - before;
  };
  EXPECT_GE(plan_all(0), 200);
  EXPECT_EQ(plan_all(0) + plan_all(101), 0);
}

TEST(PlanCache, GivesWhatPlanningAfreshWouldWhenItOverflows) {
  const auto cache = std::make_unique<detail::PlanCache>();
  for (int pass = 0; pass < 2; ++pass) {
    for_many_workloads([&](const block::Workload& work, const block::Machine& machine) {
      EXPECT_EQ(GemmPlan(*request(work, machine).recipe(cache.get())).choice(),
                plan_for(work, machine).choice());
    });
  }
}

}  // namespace
}  // namespace tilewright::test
