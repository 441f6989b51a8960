// These tests check the results, faults and times of programs that are recorded directly.

#include "tilewright/aicore/arch/program.hpp"
#include "support/matrix.hpp"
#include "tilewright/aicore/block/staged.hpp"
#include "tilewright/aicore/tile/vector.hpp"
#include "tilewright/aicore/tile/write_out.hpp"

namespace tilewright::aicore {
namespace {

using detail::Instruction;
using test::fails_with;
using test::TestMatrix;

constexpr const Chip& a2 = arch::AtlasA2::chip;

TEST(Chips, HaveNoLimitOnGlobalMemory) {
  EXPECT_EQ(arch::AtlasA2::chip.capacity(Memory::global), std::numeric_limits<Index>::max());
}

TEST(Fractals, PutElementsWhereTheirNamesSay) {
  // The matrix has 2×3 fractals of f16. The element is at (1, 2) in the fractal at (1, 1).
  EXPECT_EQ(layout_of(Format::zZ, DType::f16, 32, 48)(17, 18), 4 * 256 + 1 * 16 + 2);
  EXPECT_EQ(layout_of(Format::zN, DType::f16, 32, 48)(17, 18), 3 * 256 + 1 * 16 + 2);
  EXPECT_EQ(layout_of(Format::nZ, DType::f16, 32, 48)(17, 18), 4 * 256 + 2 * 16 + 1);
  EXPECT_EQ(layout_of(Format::nN, DType::f16, 32, 48)(17, 18), 3 * 256 + 2 * 16 + 1);
  EXPECT_EQ(layout_of(Format::zN, DType::i8, 16, 64)(1, 33), 512 + 32 + 1);
  EXPECT_EQ(layout_of(Format::nZ, DType::f32, 16, 16)(9, 1), 128 + 8 + 1);
  EXPECT_EQ(bytes_of_tile(Format::zN, DType::f32, 17, 9), 4 * 512);
}

/// One 16x16x16 product, in which each pipe waits for the one before.
class OneTile : public ::testing::Test {
 protected:
  void load() {
    copy(cube, program.global("a", a.array()).matrix(), l1);
    order_once({&cube, Pipe::mte2}, {&cube, Pipe::mte1});
  }

  void compute(const MultiplyOptions& options = {}) {
    copy(cube, l1, l0a);
    copy(cube, l1, l0b);
    order_once({&cube, Pipe::mte1}, {&cube, Pipe::cube});
    multiply(cube, l0a, l0b, l0c, options);
    order_once({&cube, Pipe::cube}, {&cube, Pipe::fix});
  }

  Tile result() { return program.global("out", out.array()).matrix(); }
  Status run() const { return program.run().status(); }

  TestMatrix a = TestMatrix(16, 16).randomize(1);
  TestMatrix out{16, 16};
  Program program{a2, 2};
  Core& cube = program.cube(0);
  Core& vector = program.vector(0, 1);
  Tile l1 = cube.allocate(Memory::l1, DType::f32, Format::zN, 16, 16);
  Tile l0a = cube.allocate(Memory::l0a, DType::f32, Format::zZ, 16, 16);
  Tile l0b = cube.allocate(Memory::l0b, DType::f32, Format::nZ, 16, 16);
  Tile l0c = cube.allocate(Memory::l0c, DType::f32, Format::zN, 16, 16);
  Tile ub = vector.allocate(Memory::ub, DType::f32, Format::row, 16, 16);
};

TEST_F(OneTile, GivesTheProduct) {
  load();
  compute();
  write_out(cube, l0c, result());
  ASSERT_OK(run());
  EXPECT_TRUE(is_product(out, a, a));
}

TEST_F(OneTile, Hf32KeepsElevenBitsOfFraction) {
  a.fill([](Index row, Index column) { return row == column ? 1 + 0x1p-11F + 0x1p-13F : 0; });
  load();
  compute({.hf32 = true});
  write_out(cube, l0c, result());
  ASSERT_OK(run());
  EXPECT_EQ(out(3, 3), 1 + 0x1p-10 + 0x1p-22);
}

TEST_F(OneTile, VectorCoreTakesOverThroughGm) {
  load();
  compute();
  const Tile between =
      program.allocate("between", DType::f32, Format::row, out.array().layout()).matrix();
  write_out(cube, l0c, between, {.scale = -2, .relu = true});
  order_once({&cube, Pipe::fix}, {&vector, Pipe::mte2});
  copy(vector, between, ub);
  order_once({&vector, Pipe::mte2}, {&vector, Pipe::vector});
  transform(vector, ub, ub, [](const auto& x) { return x + 1.0F; });
  add_to(vector, ub, ub);
  order_once({&vector, Pipe::vector}, {&vector, Pipe::mte3});
  copy(vector, ub, result());
  ASSERT_OK(run());
  EXPECT_TRUE(matches(out, [&](Index row, Index column) {
    const test::Expected sum = product_at(a, a, row, column);
    return test::Expected{2 * (std::max(-2 * sum.value, 0.0) + 1), 4 * sum.tolerance + 1e-6};
  }));
}

TEST_F(OneTile, SumsThatWereNeverBegunCannotGoOn) {
  load();
  compute({.accumulate = true});
  EXPECT_TRUE(fails_with(run(), "nothing has written L0C of cube core 0, bytes 0 to 1023"));
}

TEST_F(OneTile, HalvesOfATileDoNotRaceThoughTheirFractalsAlternate) {
  const Tile tall = cube.allocate(Memory::l0c, DType::f32, Format::zN, 32, 16);
  load();
  compute();
  multiply(cube, l0a, l0b, tall.slice({0, 16}, {0, 16}));
  order_once({&cube, Pipe::cube}, {&cube, Pipe::fix});
  write_out(cube, tall.slice({0, 16}, {0, 16}), result());
  multiply(cube, l0a, l0b, tall.slice({16, 16}, {0, 16}));
  EXPECT_OK(run());
  multiply(cube, l0a, l0b, tall.slice({0, 16}, {0, 16}));
  EXPECT_TRUE(fails_with(run(), "race in L0C"));
}

TEST_F(OneTile, CoresMayAddToOneTileButNotWriteIt) {
  out.fill([](Index, Index) { return 1.0F; });
  const auto send = [&](Core& core, f32 value, bool add) {
    const Tile sums = core.allocate(Memory::l0c, DType::f32, Format::zN, 16, 16);
    core.issue({"fill", Pipe::fix, 1, {}, {&sums}},
               [=] { write_tile(std::vector<f32>(256, value), sums); });
    write_out(core, sums, result(), {.add = add});
  };
  send(cube, 2, true);
  send(program.cube(1), 4, true);
  ASSERT_OK(run());
  EXPECT_EQ(out(5, 5), 7);
  send(cube, 8, false);
  EXPECT_TRUE(fails_with(run(), "race in GM"));
}

TEST_F(OneTile, TwoViewsOfWrittenBytesAreRefused) {
  copy(vector, program.global("turned", out.array().transposed()).matrix(), ub);
  copy(vector, ub, result());
  EXPECT_TRUE(fails_with(run(), "out is written, and overlaps turned"));
}

TEST_F(OneTile, AConstArrayIsNotWritten) {
  copy(vector, ub, program.global("a", AnyArray(a.array())).matrix());
  EXPECT_TRUE(fails_with(run(), "writes to a, which is const"));
}

TEST_F(OneTile, AWiderTypeOverflowsItsTile) {
  copy(vector, result(),
       vector.allocate(Memory::ub, DType::i8, Format::row, 16, 16).holding(result()));
  EXPECT_TRUE(
      fails_with(run(), "overflows its tile in UB: it needs 1024 bytes, and there are 256"));
}

TEST_F(OneTile, AnUnorderedReadIsARaceAndNothingIsWritten) {
  copy(cube, program.global("a", a.array()).matrix(), l1);
  compute();
  write_out(cube, l0c, result());
  const Status status = run();
  for (const char* words : {"race in L1 of cube core 0, bytes 0 to 1023", "GM→L1 writes on MTE2",
                            "L1→L0B reads on MTE1"})
    EXPECT_TRUE(fails_with(status, words));
  EXPECT_EQ(out.written(), 0);
}

TEST_F(OneTile, AnOverwriteIsARaceEvenIfItComesLateEnough) {
  load();
  compute();
  cube.issue({"dawdle", Pipe::mte2, 1e6, {}, {}}, [] {});
  copy(cube, program.global("a", a.array()).matrix(), l1);
  EXPECT_TRUE(fails_with(run(), "race in L1"));
}

TEST_F(OneTile, CoresRaceInGmUnlessABarrierOrdersThem) {
  Core& other = program.vector(1, 0);
  vector.issue({"fill", Pipe::mte3, 1, {}, {&ub}}, [] {});
  copy(vector, ub, result());
  order_once({&vector, Pipe::mte3}, {&vector, Pipe::scalar});
  for (Index core = 0; core < 4; ++core) program.vector(core / 2, core % 2).barrier();
  copy(other, result(), other.allocate(Memory::ub, DType::f32, Format::row, 16, 16));
  EXPECT_OK(run());

  for (Index core = 0; core < 4; ++core) {
    std::erase_if(detail::instructions_of(program.vector(core / 2, core % 2)),
                  [](const Instruction& one) { return one.kind == Instruction::Kind::barrier; });
  }
  EXPECT_TRUE(fails_with(run(), "race in GM, out, rows 0 to 15 and columns 0 to 15"));
}

TEST_F(OneTile, ADeadlockGivesItsCycleAlone) {
  cube.wait(Pipe::mte1, Pipe::mte2, 0);  // This wait is not a part of the cycle.
  cube.wait(Pipe::cube, Pipe::mte1, 3);
  cube.set(Pipe::mte1, Pipe::cube, 2);
  cube.set(Pipe::mte1, Pipe::mte2, 0);
  cube.wait(Pipe::mte1, Pipe::cube, 2);
  cube.set(Pipe::cube, Pipe::mte1, 3);
  EXPECT_EQ(run().message(),
            "deadlock, in a cycle of waits: MTE1 of cube core 0 (instruction 1) waits for flag 3 "
            "from M to MTE1 of cube core 0; "
            "M of cube core 0 (instruction 4) waits for flag 2 from MTE1 to M of cube core 0");
}

TEST_F(OneTile, AScalarPipeThatWaitsIssuesNothing) {
  cube.wait(Pipe::mte2, Pipe::scalar, 0);
  cube.set(Pipe::mte2, Pipe::scalar, 0);
  EXPECT_TRUE(fails_with(run(), "MTE2 of cube core 0 (instruction 1) waits to be issued"));
}

TEST_F(OneTile, AWaitThatNothingAnswers) {
  vector.wait(cube.port(Pipe::fix), Pipe::mte2, 1);
  EXPECT_TRUE(fails_with(
      run(),
      "flag 1 from FIX of cube core 0 to MTE2 of vector core 1, which is set too few times"));
}

TEST_F(OneTile, ABarrierThatACoreMisses) {
  vector.barrier();
  EXPECT_TRUE(fails_with(run(), "waits at a barrier for vector core 0, which never comes to it"));
}

TEST_F(OneTile, AFlagLeftSet) {
  cube.set(Pipe::cube, Pipe::fix, 7);
  EXPECT_TRUE(fails_with(run(), "left set: flag 7 from M to FIX of cube core 0 has 1 set(s)"));
}

TEST_F(OneTile, AFlagSetTwice) {
  for (int turn = 0; turn < 2; ++turn) {
    cube.set(Pipe::cube, Pipe::fix, 0);
    cube.wait(Pipe::cube, Pipe::fix, 0);
  }
  EXPECT_TRUE(fails_with(run(), "overflow: instruction 2 sets flag 0 from M to FIX"));
}

TEST_F(OneTile, AFlagBetweenCoresHoldsFifteenSets) {
  for (int sets = 1; sets <= 16; ++sets) {
    EXPECT_OK(run());
    cube.set(Pipe::fix, vector.port(Pipe::mte2), 0);
    vector.wait(cube.port(Pipe::fix), Pipe::mte2, 0);
  }
  EXPECT_TRUE(fails_with(run(), "may hold 15 sets already"));
}

/// No wait in this pipeline implies another, so deleting any that guards a buffer must cause a
/// race.
TEST(Staged, EachWaitIsNeeded) {
  Program program(a2, 1, Arithmetic::skipped);
  Core& core = program.vector(0, 0);
  const auto allocate = [&] { return core.allocate(Memory::ub, DType::f32, Format::row, 4, 8); };
  const GlobalArray array =
      program.allocate("x", DType::f32, Format::row, ArrayLayout(std::array<Index, 3>{5, 4, 8}));
  Staged<> in(core, Pipe::mte2, Pipe::vector, 2, allocate);
  Staged<> out(core, Pipe::vector, Pipe::mte3, 2, allocate);
  for (Index turn = 0; turn < 5; ++turn) {
    in.produce([&](const Tile& stage) { copy(core, array.matrix(turn), stage); });
    in.consume(
        [&](const Tile& from) { out.produce([&](const Tile& to) { copy(core, from, to); }); });
    out.consume([&](const Tile& stage) { copy(core, stage, array.matrix(turn)); });
  }
  const Index guarding = std::ssize(detail::instructions_of(core));
  in.drain();
  out.drain();
  ASSERT_OK(program.run().status());

  const std::vector<Instruction> whole = detail::instructions_of(core);
  Index waits = 0;
  for (Index i = 0; i < std::ssize(whole); ++i) {
    if (!detail::nth(whole, i).waits()) continue;
    ++waits;
    detail::instructions_of(core).erase(detail::instructions_of(core).begin() + i);
    const Status status = program.run().status();
    EXPECT_TRUE(fails_with(status, i < guarding ? "race in " : "left set")) << i;
    EXPECT_TRUE(
        fails_with(status, std::string(name_of(detail::nth(whole, i).pipe)) + " of vector core 0"))
        << i;
    detail::instructions_of(core) = whole;
  }
  EXPECT_EQ(waits, 4 * 5);
}

TEST(Program, RefusesWhatTheChipLacks) {
  const auto refuses = [](std::string_view words, const auto& record) {
    Program program(a2, 2);
    const auto tile = [&](Core& core, Memory memory, Format format) {
      return core.allocate(memory, DType::f16, format, 16, 16);
    };
    record(program.cube(0), program, tile);
    EXPECT_TRUE(fails_with(program.run().status(), words));
  };
  refuses("overflow L0B of cube core 0: they need 66048 bytes, and atlas-a2 has 65536",
          [](Core& cube, Program&, auto tile) {
            cube.allocate(Memory::l0b, DType::f16, Format::nZ, 128, 256);
            tile(cube, Memory::l0b, Format::nZ);
          });
  refuses("L1→L0A on cube core 0 is given a slice that reaches outside its tile in L1",
          [](Core& cube, Program&, auto tile) {
            copy(cube, tile(cube, Memory::l1, Format::zN).slice({1, 16}, {0, 16}),
                 tile(cube, Memory::l0a, Format::zZ));
          });
  refuses("no copy goes from L0A to L1", [](Core& cube, Program&, auto tile) {
    copy(cube, tile(cube, Memory::l0a, Format::zZ), tile(cube, Memory::l1, Format::zN));
  });
  refuses("cannot reach L1 of cube core 1", [](Core& cube, Program& program, auto tile) {
    copy(cube, tile(program.cube(1), Memory::l1, Format::zN), tile(cube, Memory::l0a, Format::zZ));
  });
  refuses("on atlas-a2 it must be f16 as zZ in L0A", [](Core& cube, Program&, auto tile) {
    multiply(cube, tile(cube, Memory::l0a, Format::zN), tile(cube, Memory::l0b, Format::nZ),
             tile(cube, Memory::l0c, Format::zN));
  });
  refuses("no path from L0C to UB", [](Core& cube, Program& program, auto tile) {
    const Tile ub = tile(program.vector(0, 0), Memory::ub, Format::row);
    write_out(cube, tile(cube, Memory::l0c, Format::zN), {ub, ub});
  });
  refuses("outside its tile in GM", [](Core& cube, Program& program, auto tile) {
    const ArrayLayout two(std::array<Index, 3>{2, 16, 16});
    copy(cube, program.allocate("x", DType::f16, Format::row, two).at({{2}, {0, 16}, {0, 16}}),
         tile(cube, Memory::l1, Format::zN));
  });
  refuses("must begin where a fractal does", [](Core& cube, Program&, auto tile) {
    multiply(cube, tile(cube, Memory::l0a, Format::zZ).slice({3, 8}, {0, 16}),
             tile(cube, Memory::l0b, Format::nZ),
             tile(cube, Memory::l0c, Format::zN).slice({0, 8}, {0, 16}));
  });
  refuses("negative or not finite", [](Core& cube, Program&, auto) {
    cube.issue({"x", Pipe::cube, -1, {}, {}}, [] {});
  });
  refuses("cannot allocate in UB",
          [](Core& cube, Program&, auto tile) { tile(cube, Memory::ub, Format::row); });
  refuses("flags 0 to 7", [](Core& cube, Program&, auto) { cube.set(Pipe::cube, Pipe::fix, 8); });
  refuses("lacks that pipe",
          [](Core& cube, Program&, auto) { cube.set(Pipe::vector, Pipe::fix, 0); });
  refuses("only a cube core and its own vector cores", [](Core& cube, Program& program, auto) {
    cube.set(Pipe::fix, program.vector(1, 0).port(Pipe::mte2), 0);
  });
  refuses("there is no cube core 2", [](Core&, Program& program, auto) { program.cube(2); });
}

/// Returns an A2 that has only the published costs.
Chip ideal_chip() {
  Chip chip = a2;
  chip.calibration = {0, 0, 0, 0, 1e6, 1e6, 1, 0, 1.0 / 3, 0, 0};
  return chip;
}

/// Returns the cycles that `cores` cores take when each loads its own tile `times` times.
double cycles_to_load(Index cores, int times) {
  Program program(ideal_chip(), cores, Arithmetic::skipped);
  const GlobalArray array = program.allocate("a", DType::f16, Format::row,
                                             ArrayLayout(std::array<Index, 3>{cores, 256, 256}));
  for (Index core = 0; core < cores; ++core) {
    const Tile l1 = program.cube(core).allocate(Memory::l1, DType::f16, Format::zN, 256, 256);
    for (int time = 0; time < times; ++time) copy(program.cube(core), array.matrix(core), l1);
  }
  return program.run()->microseconds * 1800;
}

TEST(Timing, ALoadIsBoundByItsPipeOrByAShareOfGmAndThenOfL2) {
  constexpr double bytes = 256 * 256 * 2;
  EXPECT_NEAR(cycles_to_load(1, 1), bytes / 256, 1e-3);
  EXPECT_NEAR(cycles_to_load(24, 1), 24 * bytes / (1800 / 1.8), 1e-3);
  EXPECT_NEAR(cycles_to_load(24, 2) - cycles_to_load(24, 1), 24 * bytes / (7860 / 1.8), 1e-3);
}

TEST(Timing, TheCubesRateFollowsTheType) {
  const auto cycles = [](DType dtype, bool hf32) {
    Program program(ideal_chip(), 1, Arithmetic::skipped);
    Core& cube = program.cube(0);
    const Tile a = cube.allocate(Memory::l0a, dtype, Format::zZ, 50, 64);
    const Tile b = cube.allocate(Memory::l0b, dtype, Format::nZ, 64, 64);
    cube.issue({"fill", Pipe::cube, 0, {}, {&a, &b}}, [] {});
    multiply(cube, a, b, cube.allocate(Memory::l0c, sum_type(dtype), Format::zN, 50, 64),
             {.hf32 = hf32});
    return std::lround(program.run()->microseconds * 1800);
  };
  EXPECT_EQ(cycles(DType::f16, false), 64);
  EXPECT_EQ(cycles(DType::i8, false), 32);
  EXPECT_EQ(cycles(DType::f32, true), 128);
  EXPECT_EQ(cycles(DType::f32, false), 256);
}

TEST(Timing, PipesOverlapUnlessAFlagOrdersThem) {
  const auto report = [](std::optional<Handshake> handshake) {
    Program program(ideal_chip(), 1);
    Core& cube = program.cube(0);
    cube.issue({"first", Pipe::cube, 900, {}, {}}, [] {});
    cube.issue({"second", Pipe::cube, 1800, {}, {}}, [] {});
    if (handshake) cube.set(Pipe::cube, Pipe::fix, 0);
    if (handshake == Handshake::flags) cube.wait(Pipe::cube, Pipe::fix, 0);
    if (handshake == Handshake::unit_flag) cube.unit_wait(Pipe::cube, Pipe::fix, 0);
    cube.issue({"third", Pipe::fix, 3600, {}, {}}, [] {});
    return *program.run();
  };
  EXPECT_DOUBLE_EQ(report(std::nullopt).microseconds, 2);
  EXPECT_DOUBLE_EQ(report(Handshake::unit_flag).microseconds, 2.5);
  const Report ordered = report(Handshake::flags);
  EXPECT_DOUBLE_EQ(ordered.microseconds, 3.5);
  EXPECT_DOUBLE_EQ(ordered.busy(Pipe::cube), 1.5 / 3.5);
  EXPECT_EQ(ordered.bound(), "transfer");
}

}  // namespace
}  // namespace tilewright::aicore
