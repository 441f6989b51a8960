#include "tilewright/block/pipeline.hpp"

#include "support/matrix.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/runtime/workspace.hpp"

namespace tilewright::test {
namespace {

using block::Storage;

constexpr block::Machine narrow{DType::f32, 8, 6, 16, {32 << 10, 512 << 10, 32 << 20}, 2};
constexpr block::Machine wide{DType::bf16, 32, 6, 64, {48 << 10, 2 << 20, 100 << 20, 2}, 96};
constexpr block::Machine tiny{DType::f32, 4, 4, 8, {1 << 10, 4 << 10, 0, 8}, 3};

block::Workload workload(GemmShape shape, Storage b) {
  return {shape, 1, 1, {DType::f32, Storage::rows}, {DType::f32, b}, true};
}

void for_many_workloads(
    const std::function<void(const block::Workload&, const block::Machine&)>& check) {
  std::minstd_rand generator(1);
  const auto size = [&] { return static_cast<Index>(generator() % (1U << generator() % 18)); };
  const auto storage = [&](unsigned kinds) { return static_cast<Storage>(generator() % kinds); };
  for (int trial = 0; trial < 30000; ++trial) {
    const block::Machine machine = std::array{narrow, wide, tiny}[generator() % 3];
    const auto dtype = [&] {
      return machine.operand == DType::bf16 ? DType::bf16 : all_dtypes[generator() % 3];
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

TEST(Pipelines, GiveBlocksThatTheMainLoopCanRun) {
  for (const char* name : {"auto", "small", "few_rows", "resident_a", "preload", "pingpong"}) {
    const pipeline::Auto policy = *pipeline::Auto::parse(name);
    for_many_workloads([&](const block::Workload& work, const block::Machine& machine) {
      const block::Blocking blocking = policy.blocking(work, machine);
      const GemmShape shape = blocking.transposed ? work.shape.transposed() : work.shape;
      const auto [m, n, k] = blocking.block;
      ASSERT_GE(std::min({m, n, k, blocking.strip_rows}), 1) << name;
      ASSERT_TRUE(n >= shape.n || n % tile::panel_width == 0) << name;
      ASSERT_TRUE(k >= shape.k || k % 2 == 0) << name;
      ASSERT_TRUE(blocking.workers >= 1 && blocking.workers <= machine.threads) << name;
    });
  }
}

TEST(Pipelines, SmallNeedsOnlyTheStack) {
  for_many_workloads([](const block::Workload& work, const block::Machine& machine) {
    const block::Blocking blocking = pipeline::Small::blocking(work, machine);
    ASSERT_LE(block::detail::ScratchLayout(work, blocking, machine.operand).bytes(),
              detail::stack_workspace_bytes);
    ASSERT_TRUE(work.batches > 1 || blocking.workers == 1);
  });
}

TEST(Pipelines, AutoGoesByTheKindOfShape) {
  const auto chosen = [](GemmShape shape, Storage b) {
    return pipeline::Auto{}.blocking(workload(shape, b), narrow).pipeline;
  };
  EXPECT_EQ(chosen({16, 16, 16}, Storage::rows), "small");
  EXPECT_EQ(chosen({1, 4096, 4096}, Storage::columns), "few_rows");
  EXPECT_EQ(chosen({32, 4096, 4096}, Storage::panels), "few_rows");
  EXPECT_EQ(chosen({32, 4096, 4096}, Storage::columns), "resident_a");
  EXPECT_EQ(chosen({1024, 1024, 1024}, Storage::rows), "preload");
}

TEST(Pipelines, BlocksGrowWithTheCaches) {
  const block::Workload work = workload({8192, 8192, 8192}, Storage::rows);
  block::Machine larger = narrow;
  larger.caches.l2 *= 2;
  EXPECT_GT(pipeline::Preload::blocking(work, larger).block.n,
            pipeline::Preload::blocking(work, narrow).block.n);
}

}  // namespace
}  // namespace tilewright::test
