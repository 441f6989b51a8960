// These tests run Gemm and GroupedGemm on the chips.

#include <set>

#include "support/matrix.hpp"
#include "tilewright/aicore.hpp"

namespace tilewright::aicore {
namespace {

using test::Expected;
using test::fails_with;
using test::Form;
using test::TestMatrix;

using ChipGemm = Gemm<f32, f32, f32>::with<arch::AtlasA2>;

constexpr std::array policies{"small",      "pingpong",  "preload", "preload_async",
                              "resident_a", "shuffle_k", "padded"};
constexpr std::array schedules{"data_parallel", "split_k", "tail_split_k", "stream_k",
                               "single_core_split_k"};

/// These tiles do not divide the test's matrices, and their number is no multiple of the three
/// cores.
Choice small_tiles(std::string_view policy, std::string_view schedule) {
  return {.pipeline = policy, .schedule = schedule, .block = GemmShape{32, 32, 32}, .workers = 3};
}

class OnChips : public ::testing::TestWithParam<std::tuple<int, const char*>> {
 protected:
  GemmOptions options(std::string_view policy) const {
    return {.choice = small_tiles(policy, std::get<1>(GetParam())), .on_chip = &on_chip};
  }

  /// Returns one element of relu((a × b + bias) × scales).
  Expected fused_at(Index row, Index column) const {
    const Expected sum = product_at(a, b, row, column);
    return {std::max((sum.value + bias(0, column)) * scales(0, column), 0.0), sum.tolerance + 2e-6};
  }

  auto fused() const { return relu((acc + load(bias.matrix())) * load(scales.matrix())); }

  Report report;
  Options on_chip{.report = &report,
                  .l0_tile = GemmShape{16, 32, 16},
                  .chip = detail::nth(chips, std::get<0>(GetParam()))};
  TestMatrix a = TestMatrix(37, 90).randomize(1);
  TestMatrix b = TestMatrix(90, 50).randomize(2);
  TestMatrix bias = TestMatrix(1, 50).randomize(3);
  TestMatrix scales = TestMatrix(1, 50).randomize(4);
};

INSTANTIATE_TEST_SUITE_P(All, OnChips,
                         ::testing::Combine(::testing::Values(0, 1),
                                            ::testing::ValuesIn(schedules)));

TEST_P(OnChips, EveryPolicyTakesEveryStride) {
  for (const char* policy : policies) {
    for (const Form form : test::all_forms) {
      const TestMatrix left = TestMatrix(37, 90, DType::f32, form).randomize(1);
      const TestMatrix right = TestMatrix(90, 50, DType::f32, form).randomize(2);
      const TestMatrix out(37, 50, DType::f32, form);
      ASSERT_OK(ChipGemm(options(policy)).run(left.matrix(), right.matrix(), out.matrix()));
      EXPECT_TRUE(is_product(out, left, right)) << policy;
    }
  }
}

TEST_P(OnChips, AnEpilogueIsAppliedOnceOnWhicheverCore) {
  const TestMatrix out(37, 50);
  ASSERT_OK(ChipGemm(options("preload")).run(a.matrix(), b.matrix(), out.matrix(), fused()));
  EXPECT_TRUE(matches(out, [&](Index row, Index column) { return fused_at(row, column); }));
  EXPECT_EQ(report.busy(Pipe::vector) == 0,
            std::string_view(std::get<1>(GetParam())) == "data_parallel");
}

TEST_P(OnChips, VectorCoresApplyAnyTreeInPlace) {
  const TestMatrix before = TestMatrix(37, 50).randomize(5);
  const TestMatrix out = TestMatrix(37, 50).randomize(5);
  const TestMatrix kept(37, 50);
  ASSERT_OK(ChipGemm(options("pingpong"))
                .run(a.matrix(), b.matrix(), out.matrix(),
                     store(acc, kept.matrix()) - load(out.matrix())));
  EXPECT_TRUE(is_product(kept, a, b));
  EXPECT_TRUE(matches(out, [&](Index row, Index column) {
    return Expected{kept(row, column) - before(row, column), 1e-6};
  }));
  if (std::string_view(std::get<1>(GetParam())) != "data_parallel") return;
  const bool direct = std::ranges::any_of(
      report.spans, [](const Span& span) { return span.name == std::string_view("L0C→UB"); });
  EXPECT_EQ(direct, report.chip == "ascend-950");
}

TEST_P(OnChips, EmptySizesWriteEverything) {
  for (const GemmShape shape : {GemmShape{37, 50, 0}, {0, 50, 9}, {37, 0, 9}, {1, 1, 1}}) {
    for (const char* policy : policies) {
      const TestMatrix left = TestMatrix(shape.m, shape.k).randomize(1);
      const TestMatrix right = TestMatrix(shape.k, shape.n).randomize(2);
      const TestMatrix out(shape.m, shape.n);
      ASSERT_OK(ChipGemm(options(policy)).run(left.matrix(), right.matrix(), out.matrix()));
      EXPECT_TRUE(is_product(out, left, right)) << policy;
    }
  }
}

TEST_P(OnChips, GroupsShareOneLaunch) {
  const std::array<Index, 3> ends{5, 5, 36};
  const TestMatrix weights = TestMatrix(3 * 90, 50).randomize(6);
  const TestMatrix out(37, 50);
  const GroupedGemm<f32, f32, f32>::with<arch::AtlasA2> gemm(options("preload"));
  ASSERT_OK(gemm.run(a.matrix(), array(weights.matrix().data(), {3, 90, 50}), out.matrix(),
                     RowGroups{ends}, fused()));
  EXPECT_TRUE(matches(out, [&](Index row, Index column) {
    if (row >= 36) return Expected{};
    double sum = bias(0, column);
    for (Index k = 0; k < 90; ++k) sum += a(row, k) * weights((row < 5 ? 0 : 180) + k, column);
    return Expected{std::max(sum * scales(0, column), 0.0), 3e-5};
  }));
}

TEST_P(OnChips, TheCallbackSeesEachBlockOnceAndWritten) {
  const TestMatrix out(37, 50);
  std::multiset<std::pair<Index, Index>> corners;
  const auto note = [&](const Place& place) {
    corners.emplace(place.rows.begin, place.columns.begin);
    for (Index row = place.rows.begin; row < place.rows.end(); ++row)
      EXPECT_FALSE(std::isnan(out(row, place.columns.end() - 1)));
  };
  const pipeline::WithCallback<decltype(note), pipeline::PreloadAsync<3, 1, 2, 2, 1>> policy(note);
  ASSERT_OK(ChipGemm::with<decltype(policy)>(options("auto"), policy)
                .run(a.matrix(), b.matrix(), out.matrix()));
  EXPECT_EQ(corners, (std::multiset<std::pair<Index, Index>>{{0, 0}, {0, 32}, {32, 0}, {32, 32}}));
}

using detail::Instruction;

/// Deletes each instruction of `core` for which `is_chosen` holds, one at a time, and calls
/// `expect(pipe, guards, status)`. `guards` says whether its pipe has an operation after it.
void without_each(Program& program, Core& core, const auto& is_chosen, const auto& expect) {
  std::vector<Instruction>& instructions = detail::instructions_of(core);
  const std::vector<Instruction> whole = instructions;
  for (auto deleted = whole.begin(); deleted != whole.end(); ++deleted) {
    if (!is_chosen(*deleted)) continue;
    instructions.erase(instructions.begin() + (deleted - whole.begin()));
    const bool guards = std::any_of(deleted, whole.end(), [&](const Instruction& later) {
      return later.pipe == deleted->pipe && later.kind == Instruction::Kind::operation;
    });
    expect(deleted->pipe, guards, program.run().status());
    instructions = whole;
  }
}

bool is_wait(const Instruction& instruction) { return instruction.waits(); }
bool is_set(const Instruction& instruction) { return instruction.kind == Instruction::Kind::set; }

/// Every missing wait leaves its flag set. Not every one also causes a race, because A's and B's
/// rings join the same pipes, so one ring's wait may imply the other's. Staged.EachWaitIsNeeded
/// covers a program without such a pair.
TEST_P(OnChips, EveryMissingWaitIsReported) {
  const TestMatrix out(37, 50);
  const TestMatrix kept(37, 50);
  on_chip.arithmetic = Arithmetic::skipped;
  on_chip.l0_tile = GemmShape{32, 32, 16};
  for (const char* policy : policies) {
    std::set<Pipe> raced;
    on_chip.edit = [&](Program& program) {
      ASSERT_OK(program.run().status());
      for (Core* core : {&program.cube(0), &program.vector(0, 0), &program.vector(0, 1)}) {
        without_each(program, *core, is_wait, [&](Pipe pipe, bool guards, const Status& status) {
          EXPECT_TRUE(fails_with(status, "left set")) << policy;
          if (status.message().starts_with("race in ")) raced.insert(pipe);
          if (guards && pipe == Pipe::mte3) {
            EXPECT_TRUE(fails_with(status, "race in UB")) << policy;
          }
        });
      }
    };
    const ChipGemm gemm(options(policy));
    ASSERT_OK(gemm.run(a.matrix(), b.matrix(), out.matrix(), fused()));
    ASSERT_OK(gemm.run(a.matrix(), b.matrix(), out.matrix(),
                       store(acc, kept.matrix()) - load(bias.matrix())));
    raced.erase(Pipe::scalar);
    EXPECT_EQ(raced.size(), all_pipes.size() - 1) << policy;
  }
}

TEST_P(OnChips, EveryMissingSetIsADeadlock) {
  const TestMatrix out(37, 50);
  Index sets = 0;
  on_chip.arithmetic = Arithmetic::skipped;
  on_chip.edit = [&](Program& program) {
    for (Core* core : {&program.cube(0), &program.vector(0, 0)}) {
      without_each(program, *core, is_set, [&](Pipe, bool, const Status& status) {
        EXPECT_TRUE(fails_with(status, "deadlock")) << sets;
        ++sets;
      });
    }
  };
  ASSERT_OK(ChipGemm(options("padded"))
                .run(a.matrix(), b.matrix(), out.matrix(), acc - load(bias.matrix())));
  EXPECT_GT(sets, 30);
}

/// This loop is correct only if a core has one block, because nothing orders a write-out before the
/// next block's sums.
struct Careless : pipeline::Pingpong {
  Index most_written = 100;

  void chip_loop(Core& cube, const Tiling& tiling, std::span<const Block> blocks) const {
    const Tile l0c = cube.allocate(Memory::l0c, DType::f32, Format::zN, tiling.l1.m, tiling.l1.n);
    for (const Block& block :
         blocks.first(std::min(blocks.size(), static_cast<std::size_t>(most_written)))) {
      const Tile sums = l0c.slice({0, block.a.rows()}, {0, block.b.columns()});
      cube.issue({"fill", Pipe::cube, 1, {}, {&sums}}, [] {});
      order_once({&cube, Pipe::cube}, {&cube, Pipe::fix});
      block.write_out(sums);
    }
  }
};

TEST(OwnLoop, AFaultUnderAnyScheduleIsReportedThroughAnyModifier) {
  const TestMatrix a(64, 64);
  const TestMatrix out(64, 64);
  const auto run = [&]<class P>(const P& policy, std::string_view schedule) {
    const GemmOptions options{
        .choice = {.schedule = schedule, .block = GemmShape{32, 32, 16}, .workers = 5}};
    return ChipGemm::with<P>(options, policy).run(a.matrix(), a.matrix(), out.matrix());
  };
  EXPECT_OK(run(Careless{}, "data_parallel"));
  EXPECT_TRUE(fails_with(run(Careless{}, "auto"), "race in L0C"));
  EXPECT_TRUE(
      fails_with(run(pipeline::Padded<pipeline::ShuffleK<Careless>>{}, "stream_k"), "race in L0C"));
  EXPECT_TRUE(fails_with(run(Careless{{}, 0}, "data_parallel"), "wrote out 0 of its 1 blocks"));
}

TEST(ChipGemm, TakesPackedWeightsAsFractals) {
  const TestMatrix a = TestMatrix(3, 70, DType::bf16).randomize(1);
  const TestMatrix b = TestMatrix(70, 40, DType::bf16).randomize(2);
  const TestMatrix out(3, 40, DType::f16);
  const auto packed = pack(b.matrix<bf16>().transposed());
  Report report;
  const Options on_chip{.report = &report};
  ASSERT_OK(Gemm<bf16, bf16, f16>::with<arch::Ascend950>({.on_chip = &on_chip})
                .run(a.matrix<bf16>(), *packed, out.matrix<f16>()));
  EXPECT_TRUE(is_product(out, a, b));
  EXPECT_TRUE(std::ranges::any_of(report.spans, [](const Span& span) {
    return span.name == std::string_view("GM→L1 by rows");
  }));
}

TEST(ChipGemm, DequantisesOnTheWayOut) {
  const std::vector<i8> a(4 * 64, -128);
  const std::vector<i8> b(64 * 2, -128);
  const std::array scales{0x1p-10F, -0x1p-12F};
  std::array<f16, 8> out{};
  Report report;
  const Options on_chip{.report = &report};
  const Gemm<i8, i8, f16>::with<arch::AtlasA2> gemm(
      {.choice = {.schedule = "data_parallel"}, .on_chip = &on_chip});
  ASSERT_OK(gemm.run(row_major(a.data(), 4, 64), row_major(b.data(), 64, 2),
                     row_major(out.data(), 4, 2), acc * per_column(scales)));
  EXPECT_EQ(f32(out[6]), 1024);
  EXPECT_EQ(f32(out[7]), -256);
  EXPECT_EQ(report.busy(Pipe::vector), 0);
}

TEST(ChipGemm, TakesAPrologueAPairAndQuantisedWeights) {
  const TestMatrix x = TestMatrix(37, 128).randomize(1);
  const TestMatrix gain = TestMatrix(1, 128).randomize(2);
  const TestMatrix up = TestMatrix(128, 50).randomize(3);
  const TestMatrix gate = TestMatrix(128, 50).randomize(4);
  const Norm norm{NormKind::rms, array(gain.matrix().data(), {128})};
  const auto blocks = QuantizedWeights::pack<formats::detail::Q8_0>(
                          50, 128,
                          [](auto& block, Index column, Index row, Index k) {
                            std::array<u8, 34> bytes{0, 0x20};  // The scale is 2^-7.
                            for (Index i = 2; i < 34; ++i)
                              detail::nth(bytes, i) = static_cast<u8>(row * 31 + (k + i) * 17);
                            block.read(column, bytes.data());
                          })
                          ->with_activations(ActivationFormat::floating);
  const auto expect_as_on_cpu = [&]<class B>(B, const auto& b, const auto& epilogue) {
    const TestMatrix expected(37, 50);
    using OnCpu = typename Gemm<f32, B, f32>::template with<Targets<arch::Portable>>;
    ASSERT_OK(OnCpu().run(with_prologue(x.matrix(), norm), b, expected.matrix(), epilogue));
    for (const char* schedule : {"auto", "stream_k", "single_core_split_k"}) {
      const TestMatrix out(37, 50);
      const typename OnCpu::template with<arch::Ascend950> gemm(
          {.choice = {.schedule = schedule, .block = GemmShape{32, 32, 48}, .workers = 3}});
      ASSERT_OK(gemm.run(with_prologue(x.matrix(), norm), b, out.matrix(), epilogue));
      for (Index i = 0; i < Index{37} * 50; ++i)
        ASSERT_NEAR(out.matrix()(i / 50, i % 50), expected.matrix()(i / 50, i % 50), 1e-4)
            << schedule;
    }
  };
  expect_as_on_cpu(f32{}, both(gate.matrix(), up.matrix()), silu(acc) * acc2);
  expect_as_on_cpu(Quantized{}, *blocks, gelu(acc));
}

TEST(ChipGemm, APlanServesOnlyItsTarget) {
  const TestMatrix a = TestMatrix(40, 40).randomize(1);
  const TestMatrix out(40, 40);
  const Gemm<f32, f32, f32> on_cpu;
  const auto plan = ChipGemm{}.plan(a.matrix(), a.matrix(), out.matrix());
  ASSERT_OK(plan.status());
  EXPECT_TRUE(fails_with(on_cpu.execute(*plan, a.matrix(), a.matrix(), out.matrix()),
                         "the plan is for atlas-a2"));
  EXPECT_TRUE(fails_with(ChipGemm{}.execute(*on_cpu.plan(a.matrix(), a.matrix(), out.matrix()),
                                            a.matrix(), a.matrix(), out.matrix()),
                         "the plan is for"));
  EXPECT_EQ(out.written(), 0);
  ASSERT_OK(ChipGemm{}.execute(*plan, a.matrix(), a.matrix(), out.matrix()));
  EXPECT_TRUE(is_product(out, a, a));

  const ChipGemm too_large(
      {.choice = {
           .pipeline = "pingpong", .schedule = "stream_k", .block = GemmShape{128, 256, 256}}});
  EXPECT_TRUE(
      fails_with(too_large.can_implement(a.matrix(), a.matrix(), out.matrix()), "overflow L1"));
}

}  // namespace
}  // namespace tilewright::aicore
