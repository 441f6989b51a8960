// These tests emit products as PTO, and run that text through the model's checker.

#include <random>

#include "device_arrays.hpp"
#include "pto_faults.hpp"
#include "pto_interpreter.hpp"
#include "support/draws.hpp"
#include "support/matrix.hpp"

namespace tilewright::ops::aicore {
namespace {

using test::Memories;
using test::PtoInterpreter;
using tilewright::aicore::Format;

/// `emit` takes only the type and the shape of an epilogue's array.
constexpr f32 unread = 0;

double exact_gelu(double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }

/// A composition that is drawn from a seed. Its epilogue is gelu(acc + bias) × factors + residual.
struct Drawn {
  explicit Drawn(unsigned seed) : random(seed) {
    constexpr std::array policies{"small",      "pingpong",  "preload", "preload_async",
                                  "resident_a", "shuffle_k", "padded"};
    constexpr std::array schedules{"data_parallel", "split_k", "tail_split_k", "stream_k",
                                   "single_core_split_k"};
    settings.chip = seed % 2 == 0 ? "atlas-a2" : "ascend-950";
    settings.choice = {policies[seed % policies.size()], schedules[seed % schedules.size()],
                       GemmShape{one_of({16, 32}), one_of({32, 64}), 64},
                       RuntimeSwizzle{one_of({1, 2, 3}), one_of({Bands::rows, Bands::columns})},
                       one_of({1, 3, 4, 6})};
    const GemmShape tile = *settings.choice.block;
    settings.on_chip = {.l0_tile = GemmShape{tile.m, tile.n, one_of({32, 64})},
                        .layout_a = one_of({Format::row, Format::row, Format::col}),
                        .layout_b = one_of({Format::row, Format::col, Format::zN}),
                        .split_tail = one_of({false, true}),
                        .unit_flag = one_of({true, true, false}),
                        .l0c_stages = one_of({1, 2})};
    problem = {{70, 100, 320}, one_of({DType::f16, DType::bf16, DType::f32, DType::i8})};
    if (is_element(problem.dtype)) problem.out_dtype = one_of({problem.dtype, DType::f32});
    if (seed % 3 != 0) return;
    const auto array = [&](DType dtype, Index rows, Index columns) {
      return program.load(AnyArray(&unread, dtype, ArrayLayout(std::array{rows, columns})));
    };
    auto value = program.accumulator();
    value = program.call(gelu, program.call(add, value, array(DType::f16, 1, 100)));
    value = program.call(multiply, value, array(DType::f32, 70, 1));
    program.call(add, value, array(DType::bf16, 70, 100));
    settings.epilogue = &program;
  }

  template <class T>
  T one_of(std::initializer_list<T> options) {
    return options.begin()[random() % options.size()];
  }

  Index up_to(Index most) { return 1 + static_cast<Index>(random() % static_cast<unsigned>(most)); }

  /// Its extents are often tiny, or whole tiles.
  GemmShape shape(GemmShape most) {
    const auto extent = [&](Index own) {
      return std::min(one_of({up_to(3), 64 * up_to(ceil_div(own, 64)), up_to(own), up_to(own)}),
                      own);
    };
    return {extent(most.m), extent(most.n), extent(most.k)};
  }

  /// Runs some text for the product, and checks its results.
  Status run(const DeviceProduct& product, const std::string& text, GemmShape shape,
             Index batches) const {
    return product
        .check(shape, batches,
               [&](const DeviceLaunch& launch, Memories memories) -> Status {
                 TILEWRIGHT_TRY(PtoInterpreter::run(text, launch, memories));
                 std::vector<test::DeviceMatrix> terms;
                 for (const auto& [rows, columns] :
                      {std::pair{Index{1}, shape.n}, {shape.m, 1}, {shape.m, shape.n}}) {
                   if (settings.epilogue != nullptr)
                     terms.emplace_back(launch, memories,
                                        "array_" + std::to_string(terms.size() + 1), rows, columns);
                 }
                 const std::string wrong = test::first_wrong(
                     launch, memories, shape, batches, [&](double sum, auto... place) {
                       return terms.empty()
                                  ? sum
                                  : exact_gelu(sum + terms[0](place...)) * terms[1](place...) +
                                        terms[2](place...);
                     });
                 return wrong.empty() ? Status() : invalid_value(wrong);
               })
        .status();
  }

  std::mt19937 random;
  Problem problem;
  Settings settings;
  epilogue::Program program;
};

std::string text_of(GemmShape shape) { return tilewright::aicore::detail::shape_text(shape); }

TEST(Emit, TheTextComputesOtherShapesWithNoRaceOrHang) {
  for (unsigned seed = 0; seed < test::trials(35); ++seed) {
    Drawn drawn(seed);
    const Result<DeviceProduct> product = emit(drawn.problem, drawn.settings);
    ASSERT_TRUE(product.ok()) << "seed " << seed << ": " << product.status().message();
    for (Index turn = 0; turn < 3; ++turn) {
      const GemmShape shape = drawn.shape({70, 150, 320});
      const Status status = drawn.run(*product, product->kernel().text(), shape, turn == 0 ? 2 : 1);
      EXPECT_TRUE(status.ok()) << "seed " << seed << ", " << text_of(shape) << ": "
                               << status.message();
    }
    for (Index turn = 0; turn < 20; ++turn) {
      const GemmShape shape =
          drawn.shape({300, 700, drawn.settings.choice.pipeline == "resident_a" ? 320 : 2500});
      const Status status = product->tiling(shape).status();
      EXPECT_TRUE(status.ok()) << "seed " << seed << ": " << status.message();
    }
  }
}

TEST(Emit, AKernelWithTheUsualTilesServesManyBlocksOnACore) {
  for (const char* chip : {"atlas-a2", "ascend-950"}) {
    for (const char* schedule : {"data_parallel", "stream_k", "single_core_split_k"}) {
      const auto product = emit({{1000, 4096, 1024}}, {chip, {"pingpong", schedule, {}, {}, 1}});
      for (const GemmShape shape : {GemmShape{1000, 4096, 1024}, {300, 9000, 1100}})
        EXPECT_EQ(product->tiling(shape).status().message(), "") << chip << ", " << schedule;
    }
  }
}

TEST(Emit, TheTextDoesNotDependOnTheShapeOrTheCores) {
  const auto text = [](GemmShape shape, Index cores) {
    return emit({shape}, {.choice = {"preload", "stream_k", GemmShape{32, 32, 32}, {}, cores}})
        ->kernel()
        .text();
  };
  EXPECT_EQ(text({40, 50, 60}, 3), text({1000, 2000, 3000}, 24));
}

TEST(Emit, FaultsInTheTextAreCaught) {
  const std::vector<test::Fault> faults{
      {R"(pto\.wait_flag_dyn.*// b_l1 is ready)", "", "race in L1"},
      {R"(pto\.wait_flag_dyn.*// [ab]_l0 is free)", "", "race in L0"},
      {R"(pto\.set_flag_dyn.*// b_l1 is free)", "", "deadlock"},
      {R"(pto\.wait_flag_dyn.*// outgoing is ready)", "", "race in UB"},
      {R"(pto\.(sync\.wait|wait_intra_block).*// (ring|half) is ready)", "", "race in"},
      {R"(pto\.syncall.*)", "", "race in"},
      {"acc_phase final", "acc_phase partial", "deadlock"},
      {R"((b_l1\w* = pto\.alloc_tile addr = )%\w+)", "$1%c0_i64", "race in L1"},
      {R"((textract ins\(%a_l1\w*, %c0, )%\w+)", "$1%c0", "and not"},
      {R"(arith\.minsi (%\w+), %\w+)", "arith.minsi $1, $1", "does not fit"},
      {R"(pto\.tcolexpandadd)", "pto.tcolexpandsub", "and not"}};
  for (const char* chip : {"atlas-a2", "ascend-950"}) {
    Drawn drawn(0);
    drawn.problem.dtype = DType::f16;
    drawn.settings = {chip,
                      {"preload", "stream_k", GemmShape{32, 32, 64}, {}, 4},
                      {.l0_tile = GemmShape{32, 32, 32}},
                      &drawn.program};
    const Result<DeviceProduct> product = emit(drawn.problem, drawn.settings);
    ASSERT_TRUE(product.ok()) << product.status().message();
    SCOPED_TRACE(chip);
    test::expect_caught(faults, product->kernel().text(), [&](const std::string& text) {
      return drawn.run(*product, text, {70, 90, 250}, 1);
    });
  }
}

TEST(Emit, EveryFunctionOfAnEpilogueIsWrittenInPto) {
  const auto functions = std::apply(
      [](const auto&... own) {
        return std::array{std::pair{own.name, static_cast<std::size_t>(own.arity)}...};
      },
      epilogue::detail::functions);
  // Each function's result is an extra output, and a program has room for a third of them.
  for (std::size_t first = 0; first < 3; ++first) {
    std::array<f32, 16> unused{};
    epilogue::Program program;
    // Sums of integers are exact, so both sides round and compare the same numbers.
    const auto x = program.call(multiply, program.accumulator(), program.scalar(0.25F));
    const auto y = program.load(AnyArray(&unread, first == 0 ? DType::u8 : DType::f32,
                                         ArrayLayout(std::array<Index, 2>{1, 1})));
    for (std::size_t i = first; i < functions.size(); i += 3) {
      const auto [name, arity] = functions[i];
      std::array inputs{x, y, program.scalar(-std::numeric_limits<f32>::infinity())};
      if (name == "sqrt" || name.starts_with("log")) inputs[0] = program.call(tilewright::abs, x);
      if (name == "where") inputs[0] = program.call(less, program.scalar(0), x);
      program.store(
          program.call(name, std::span(inputs).first(arity)),
          AnyOutput(&unused[i / 3], DType::f32, ArrayLayout(std::array<Index, 2>{16, 32})));
    }
    program.call(multiply, x, program.scalar(22));
    const Result<DeviceProduct> product =
        emit({{16, 32, 32}, DType::i8, DType::i8},
             {.choice = {"small", "data_parallel", GemmShape{16, 32, 32}}, .epilogue = &program});
    ASSERT_TRUE(product.ok()) << product.status().message();
    const Result<double> difference =
        product->check({9, 41, 5}, 1, [&](const DeviceLaunch& launch, Memories memories) {
          return PtoInterpreter::run(product->kernel().text(), launch, memories);
        });
    ASSERT_TRUE(difference.ok()) << difference.status().message();
    EXPECT_LT(*difference, 1e-6);
  }
}

TEST(Emit, WhatPtoCannotExpressIsRefusedByName) {
  using test::fails_with;
  const auto refusal = [](const tilewright::aicore::Options& on_chip, DType dtype = DType::f16,
                          std::optional<DType> out = {}) {
    return emit(
               {{64, 64, 64}, dtype, out},
               {.choice = {"pingpong", "data_parallel", GemmShape{32, 32, 96}}, .on_chip = on_chip})
        .status();
  };
  EXPECT_TRUE(fails_with(refusal({.l0_tile = GemmShape{16, 32, 32}}), "as high and wide"));
  EXPECT_TRUE(fails_with(refusal({.l0_tile = GemmShape{32, 32, 64}}), "must divide"));
  EXPECT_TRUE(fails_with(refusal({.layout_b = Format::nZ}), "b is nZ"));
  EXPECT_TRUE(fails_with(refusal({.hf32 = true}, DType::f32), "HF32"));
  EXPECT_TRUE(fails_with(refusal({}, DType::i8, DType::f32), "through_ub"));
  EXPECT_TRUE(refusal({.through_ub = true}, DType::i8, DType::f32).ok());
}

}  // namespace
}  // namespace tilewright::ops::aicore
