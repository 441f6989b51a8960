// Every format and atom with every schedule. Python's tests hold the formats' values against their
// own libraries; these hold each target's products against those values.

#include "../../examples/nf4.hpp"
#include "support/bytes.hpp"
#include "support/draws.hpp"
#include "support/executors.hpp"
#include "support/targets.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::test {
namespace {

using Make = std::function<Result<ops::Weights>(Index n, Index k)>;

struct Format {
  std::string name;
  Index depth;  ///< Of which K is a multiple.
  Make make;
};

/// Random blocks, but for the high bytes of their scales.
Format gguf(const std::string& type, Index depth, Index bytes, const std::vector<Index>& high_bytes,
            u8 high = 0x1c) {
  return {type, depth, [=](Index n, Index k) {
            const ByteMatrix raw(n * k / depth, bytes, DType::u8, 2);
            for (Index block = 0; block < raw.array().rows(); ++block) {
              for (const Index at : high_bytes)
                raw.bytes()[static_cast<std::size_t>(block * bytes + at)] =
                    static_cast<u8>(high + block % 3);
            }
            return ops::pack_gguf(raw.bytes(), type, n, k);
          }};
}

Format rounded(const std::string& name, Index depth, Index group = 0) {
  return {name + "/" + std::to_string(group), depth, [=](Index n, Index k) {
            return ops::quantize(TestMatrix(n, k).randomize(3).array(), name, group);
          }};
}

Result<ops::Weights> asymmetric_int8(Index n, Index k) {
  const ByteMatrix zero_points(n, 1, DType::u8, 5);
  const TestMatrix scales = TestMatrix(n, 1).randomize(4);
  return ops::pack_int8(ByteMatrix(n, k, DType::u8, 6).array(),
                        {scales.array(), zero_points.array()});
}

Result<ops::Weights> users_nf4(Index n, Index k) {
  return ops::detail::weights_of(to_nf4(TestMatrix(n, k).randomize(7).matrix()));
}

const std::vector<Format>& all_formats() {
  static const std::vector<Format> formats{gguf("Q4_0", 32, 18, {1}),
                                           gguf("Q4_1", 32, 20, {1, 3}),
                                           gguf("Q5_0", 32, 22, {1}),
                                           gguf("Q5_1", 32, 24, {1, 3}),
                                           gguf("Q8_0", 32, 34, {1}),
                                           gguf("Q4_K", 256, 144, {1, 3}),
                                           gguf("Q5_K", 256, 176, {1, 3}),
                                           gguf("Q6_K", 256, 210, {209}),
                                           gguf("IQ4_NL", 32, 18, {1}),
                                           gguf("MXFP4", 32, 17, {0}, 120),
                                           gguf("Q2_K", 256, 84, {81, 83}),
                                           gguf("Q3_K", 256, 110, {109}),
                                           gguf("IQ1_S", 256, 50, {1}),
                                           gguf("IQ1_M", 256, 56, {55}),
                                           gguf("IQ2_XXS", 256, 66, {1}),
                                           gguf("IQ2_XS", 256, 74, {1}),
                                           gguf("IQ2_S", 256, 82, {1}),
                                           gguf("IQ3_XXS", 256, 98, {1}),
                                           gguf("IQ3_S", 256, 110, {1}),
                                           gguf("IQ4_XS", 256, 136, {1}),
                                           gguf("TQ1_0", 256, 54, {53}),
                                           gguf("TQ2_0", 256, 66, {65}),
                                           gguf("NVFP4", 64, 36, {0, 1, 2, 3}),
                                           rounded("int8", 1),
                                           rounded("int8", 1, 64),
                                           rounded("int4", 1, 128),
                                           rounded("int4", 1, 16),
                                           rounded("fp8", 1),
                                           rounded("fp8_e5m2", 1, 32),
                                           rounded("mxfp8", 32),
                                           {"asymmetric int8", 1, asymmetric_int8},
                                           {"nf4", 64, users_nf4}};
  return formats;
}

/// [K, N]
TestMatrix values_of(const ops::Weights& weights) {
  TestMatrix values(weights.k(), weights.n(), DType::f32, Form::columns);
  EXPECT_OK(weights.dequantize(values.matrix().transposed()));
  return values;
}

/// Each 32 have a power of two as their scale, so that quantising loses nothing.
TestMatrix representable(Index m, Index k, DType dtype, int largest_code) {
  std::minstd_rand generator(1);
  return TestMatrix(m, k, dtype).fill([&](Index row, Index column) {
    const int code = column % 32 == 0
                         ? largest_code
                         : std::uniform_int_distribution(-largest_code, largest_code)(generator);
    return std::ldexp(static_cast<f32>(code), static_cast<int>((row + column / 32) % 4) - 7);
  });
}

class LowPrecision : public ::testing::TestWithParam<std::tuple<Isa, std::string>> {
 protected:
  /// Rows that stream, that fill register tiles, and that fill a matrix unit.
  static Index rows(Draws& draws) {
    return draws.up_to(2) + draws.among(std::array{0, 2, 4, 9, 17});
  }

  ops::Execution execution(Draws& draws) {
    Choice choice{.schedule = std::get<1>(GetParam())};
    if (choice.schedule != "auto") {
      choice.block = GemmShape{draws.up_to(24), 16 * draws.up_to(5), 32 * draws.up_to(9)};
      choice.workers = draws.up_to(7);
    }
    return {{&shuffled_, std::get<0>(GetParam())}, choice};
  }

 private:
  ShuffledExecutor shuffled_{3};
};

INSTANTIATE_TEST_SUITE_P(Ops, LowPrecision,
                         ::testing::Combine(::testing::ValuesIn(available_isas()),
                                            ::testing::Values("auto", "data_parallel", "split_k",
                                                              "tail_split_k", "stream_k",
                                                              "single_core_split_k")),
                         [](const auto& test) {
                           return std::string(name_of(std::get<0>(test.param))) + "_" +
                                  std::get<1>(test.param);
                         });

TEST_P(LowPrecision, WeightsMultiplyAsTheirValues) {
  Draws draws(static_cast<unsigned>(std::get<1>(GetParam()).size()));
  for (const Format& format : all_formats()) {
    const Index k = round_up(draws.up_to(draws.among(std::array{70, 600})), format.depth);
    const Result<ops::Weights> weights = format.make(draws.up_to(k > 256 ? 20 : 90), k);
    ASSERT_OK(weights.status());
    const TestMatrix b = values_of(*weights);
    for (const ActivationFormat mode : {ActivationFormat::floating, ActivationFormat::int8,
                                        ActivationFormat::int8, ActivationFormat::int4}) {
      if (!weights->quantized()->with_activations(mode).ok()) continue;
      const Index m = rows(draws);
      SCOPED_TRACE(::testing::Message() << format.name << ", mode " << int(mode) << ", " << m << "x"
                                        << b.columns() << "x" << k);
      const DType dtype = draws.among(all_dtypes);
      const TestMatrix x =
          mode == ActivationFormat::floating
              ? draws.random(m, k, dtype)
              : representable(m, k, dtype, mode == ActivationFormat::int8 ? 127 : 7);
      const TestMatrix out = draws.matrix(m, b.columns(), DType::f32);
      ASSERT_OK(ops::linear(x.array(), *weights, out.array(),
                            {.execution = execution(draws), .activations = mode}));
      ASSERT_TRUE(is_product(out, x, b));
    }
  }
}

TEST_P(LowPrecision, FastMathRoundsManyRowsAndTheWeightsOnlyForAMatrixUnit) {
  Draws draws(static_cast<unsigned>(std::get<1>(GetParam()).size()));
  const int trials = std::get<0>(GetParam()) == Isa::amx ? 5 : 1;
  for (int trial = trials - 1; trial >= 0; --trial) {
    const Format& format = *(all_formats().end() - draws.up_to(std::ssize(all_formats())));
    const Index m = trial == 4 ? 31 : 31 + draws.up_to(trial < 2 ? 2 : 36);
    const Index k = round_up(trial == 1 ? 700 : draws.up_to(100), format.depth);
    const Result<ops::Weights> weights = format.make(draws.up_to(k > 256 ? 20 : 70), k);
    SCOPED_TRACE(::testing::Message()
                 << format.name << ", " << m << "x" << weights->n() << "x" << k);
    const TestMatrix x = draws.random(m, k, draws.among(all_dtypes));
    const TestMatrix out = draws.matrix(m, weights->n(), DType::f32);
    ops::Execution fast = execution(draws);
    fast.context.fast_math = true;
    ASSERT_OK(ops::linear(x.array(), *weights, out.array(),
                          {.execution = fast, .activations = ActivationFormat::floating}));
    const TestMatrix b = values_of(*weights);
    const bool rounds = fast.context.isa == Isa::amx && m >= 32;
    ASSERT_TRUE(rounds ? is_product(out, rounded_to_bf16(x), rounded_to_bf16(b))
                       : is_product(out, x, b));
  }
}

TEST_P(LowPrecision, ActivationsMayHaveScalesAndZeroPoints) {
  for (unsigned trial = 0; trial < 6; ++trial) {
    SCOPED_TRACE(trial);
    Draws draws(trial);
    const auto [m, n, k] = GemmShape{rows(draws), draws.up_to(70), 256 + draws.up_to(80)};
    const Index group = draws.among(std::array<Index, 3>{32, 128, k});
    const ByteMatrix codes(m, k, trial % 2 == 0 ? DType::u8 : DType::i8, trial);
    const ByteMatrix zero_points(m, ceil_div(k, group), codes.array().dtype(), trial + 1);
    const TestMatrix scales = draws.random(m, ceil_div(k, group), DType::bf16);
    const TestMatrix x = TestMatrix(m, k).fill([&](Index i, Index j) {
      return static_cast<f32>(static_cast<double>(codes(i, j) - zero_points(i, j / group)) *
                              scales(i, j / group));
    });
    const Result<ops::Weights> weights = asymmetric_int8(n, k);
    const TestMatrix out = draws.matrix(m, n, DType::f32);
    ASSERT_OK(ops::quantized_linear({codes.array(), scales.array(), zero_points.array(), group},
                                    *weights, out.array(), {.execution = execution(draws)}));
    ASSERT_TRUE(is_product(out, x, values_of(*weights)));
  }
}

TEST_P(LowPrecision, IntegersAreExactOverTheirWholeRange) {
  const std::array types{DType::i8, DType::u8};
  for (unsigned trial = 0; trial < 12; ++trial) {
    Draws draws(trial);
    const auto [m, n, k] = GemmShape{rows(draws), draws.up_to(70), draws.up_to(600)};
    const bool by_columns = draws.up_to(2) == 1;
    const ByteMatrix a(m, k, types[trial % 2], trial / 2);
    const ByteMatrix b(by_columns ? n : k, by_columns ? k : n, types[trial / 2 % 2], trial);
    if (trial < 8) {  // The extremes, which saturate a sum of two products in 16 bits.
      std::ranges::fill(a.bytes(), a.array().dtype() == DType::u8 ? 255 : 128);
      std::ranges::fill(b.bytes(), b.array().dtype() == DType::u8 ? 255 : 127 + trial / 4);
    }
    const GuardedMemory memory(m * n * bytes_of<i32>);
    const auto out = row_major(memory.data<i32>(), m, n);
    ASSERT_OK(ops::matmul(a.array(), by_columns ? b.array().transposed() : b.array(), out,
                          {.execution = execution(draws)}));
    for (Index i = 0; i < m * n; ++i) {
      Index sum = 0;
      for (Index j = 0; j < k; ++j) sum += a(i / n, j) * (by_columns ? b(i % n, j) : b(j, i % n));
      ASSERT_EQ(out(i / n, i % n), sum) << "trial " << trial << ", element " << i;
    }
  }
}

TEST(Streams, EveryNumberOfRowsIsDealtIntoTiles) {
  for (const Format& format :
       {all_formats().front(), gguf("Q5_0", 32, 22, {1}), gguf("Q6_K", 256, 210, {209}),
        gguf("IQ2_S", 256, 82, {1}), rounded("int4", 1, 16), rounded("fp8", 1)}) {
    const Result<ops::Weights> weights = format.make(19, round_up(64, format.depth));
    const TestMatrix b = values_of(*weights);
    for (const ActivationFormat mode : {ActivationFormat::floating, ActivationFormat::int8}) {
      if (!weights->quantized()->with_activations(mode).ok()) continue;
      for (const Isa isa : available_isas()) {
        const Index most = quantized_source(*weights->quantized())
                               .decoder->most_streamed_rows(isa, mode == ActivationFormat::int8);
        for (Index m = 1; m <= most + 1; ++m) {
          const TestMatrix x = representable(m, b.rows(), DType::f32, 127);
          const TestMatrix out(m, b.columns());
          ASSERT_OK(ops::linear(x.array(), *weights, out.array(),
                                {.execution = {{.isa = isa}}, .activations = mode}));
          ASSERT_TRUE(is_product(out, x, b)) << format.name << ", " << name_of(isa) << ", " << m;
        }
      }
    }
  }
}

TEST(Superblocks, OneScaleOfActivationsServesAWholeBlock) {
  for (const Format& format : all_formats()) {
    if (format.depth != formats::superblock_depth) continue;
    const Result<ops::Weights> weights = format.make(17, 512);
    const TestMatrix b = values_of(*weights);
    for (const Index m : {1, 7, 17}) {
      // Row i has the signs of column i's weights, so that no product cancels another.
      const TestMatrix x = TestMatrix(m, b.rows()).fill([&](Index i, Index k) {
        const auto code = static_cast<f32>(k % 16 == 0 ? 127 : 127 - (i + k) % 11);
        return std::ldexp(b(k, i) < 0 ? -code : code, static_cast<int>(k / 256 - i % 3));
      });
      for (const Isa isa : available_isas()) {
        const TestMatrix out(m, b.columns());
        ASSERT_OK(ops::linear(x.array(), *weights, out.array(), {.execution = {{.isa = isa}}}));
        EXPECT_TRUE(is_product(out, x, b)) << format.name << ", " << name_of(isa) << ", " << m;
      }
    }
  }
}

TEST(Stagings, ManyRowsAndADeepKTakeSeveral) {
  const auto [m, n, k] = GemmShape{150, 35, 1056};
  const TestMatrix x = representable(m, k, DType::f32, 127);
  const Result<ops::Weights> weights = all_formats().front().make(n, k);
  const TestMatrix b = values_of(*weights);
  const ByteMatrix codes(19, k, DType::i8, 1);
  const f32 one = 1;
  for (const Isa isa : available_isas()) {
    SCOPED_TRACE(name_of(isa));
    const ops::LinearOptions options{.execution = {{.isa = isa}, {.block = GemmShape{m, 48, k}}}};
    const TestMatrix out(m, n);
    ASSERT_OK(ops::linear(x.array(), *weights, out.array(), options));
    EXPECT_TRUE(is_product(out, x, b));

    const Result<ops::Weights> by_row = asymmetric_int8(n, k);
    const TestMatrix sums(19, n);
    ASSERT_OK(ops::quantized_linear({codes.array(), row_major(&one, 1, 1)}, *by_row, sums.array(),
                                    options));
    const TestMatrix values =
        TestMatrix(19, k).fill([&](Index i, Index j) { return static_cast<f32>(codes(i, j)); });
    EXPECT_TRUE(is_product(sums, values, values_of(*by_row)));
  }
}

TEST(NarrowScales, ActivationsInTheThousandsStayRightAndFinite) {
  const TestMatrix x = TestMatrix(5, 512).fill(
      [](Index row, Index) { return row % 2 == 0 ? 127 * 512.0F : -127 * 64.0F; });
  for (const Format& format : all_formats()) {
    const Result<ops::Weights> weights = format.make(16, 512);
    const TestMatrix b = values_of(*weights);
    for (const Isa isa : available_isas()) {
      const TestMatrix out(5, 16);
      ASSERT_OK(ops::linear(x.array(), *weights, out.array(), {.execution = {{.isa = isa}}}));
      EXPECT_TRUE(is_product(out, x, b)) << format.name << " on " << name_of(isa);
    }
  }
}

}  // namespace
}  // namespace tilewright::test
