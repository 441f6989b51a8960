// These tests emit attention as PTO, and run that text through the model's checker.

#include "device_arrays.hpp"
#include "pto_faults.hpp"
#include "pto_interpreter.hpp"
#include "support/draws.hpp"

namespace tilewright::ops::aicore {
namespace {

/// Returns the first element of `out` that is not attention in float64.
Status compare_attention(const AttentionProblem& problem, const DeviceLaunch& launch,
                         test::Memories memories) {
  const auto& [batch, heads, queries, keys, size, key_heads, value_size, causal, block_size,
               types] = problem;
  const test::DeviceMatrix q(launch, memories, "query", queries, size);
  const test::DeviceMatrix k(launch, memories, "key", keys, size);
  const test::DeviceMatrix v(launch, memories, "value", keys, value_size);
  const test::DeviceMatrix out(launch, memories, "out", queries, value_size);
  // The values are within 1. The weights and the result are each rounded once.
  const double allowed = types.dtype == DType::f16    ? 0x1p-10
                         : types.dtype == DType::bf16 ? 0x1p-7
                                                      : 1e-5;
  for (Index i = 0; i < batch * heads * queries; ++i) {
    const auto [head, query] = std::div(i, queries);
    const Index key_head = head / (heads / key_heads);
    std::vector<double> sums(static_cast<std::size_t>(value_size));
    double total = 0;
    for (Index key = 0; key < (causal ? query + keys - queries + 1 : keys); ++key) {
      double score = 0;
      for (Index j = 0; j < size; ++j) score += q(head, query, j) * k(key_head, key, j);
      const double weight = std::exp(score / std::sqrt(static_cast<double>(size)));
      total += weight;
      for (Index j = 0; double& sum : sums) sum += weight * v(key_head, key, j++);
    }
    for (Index j = 0; const double sum : sums) {
      const double expected = total > 0 ? sum / total : 0;
      if (const double found = out(head, query, j++); !(std::abs(found - expected) <= allowed))
        return invalid_value("query ", i, " has ", std::to_string(found), ", and not ",
                             std::to_string(expected));
    }
  }
  return {};
}

Status run_attention(const DeviceAttention& emitted, const std::string& text,
                     const AttentionProblem& problem) {
  return emitted
      .check(problem.queries, problem.keys, problem.batch,
             [&](const DeviceLaunch& launch, test::Memories memories) -> Status {
               TILEWRIGHT_TRY(test::PtoInterpreter::run(text, launch, memories));
               return compare_attention(problem, launch, memories);
             })
      .status();
}

TEST(EmitAttention, TheTextComputesOtherShapesWithNoRaceOrHang) {
  constexpr Index shapes = 10;
  const unsigned kernels = test::trials(8);
  Index refused = 0;
  for (unsigned seed = 0; seed < kernels; ++seed) {
    test::Draws draws(seed);
    const bool decodes = seed % 4 >= 2;
    const Index key_heads = draws.up_to(2);
    AttentionProblem problem{.batch = 1,
                             .heads = key_heads * draws.among(std::array<Index, 3>{1, 3, 4}),
                             .queries = decodes ? 1 : 200,
                             .keys = 300,
                             .head_size = draws.among(std::array<Index, 3>{24, 64, 128}),
                             .key_heads = key_heads,
                             .value_size = draws.among(std::array<Index, 3>{20, 64, 128}),
                             .causal = seed % 3 != 2,
                             .types = {std::array{DType::f16, DType::bf16, DType::f16, DType::f32,
                                                  DType::bf16}[seed % 5]}};
    Settings settings{seed % 2 == 0 ? "atlas-a2" : "ascend-950", {.workers = 2 + draws.up_to(4)}};
    if (seed % 8 >= 4) settings.choice.block = GemmShape{32, 64, 64};
    const Result<DeviceAttention> emitted = emit(problem, settings);
    ASSERT_TRUE(emitted.ok()) << "seed " << seed << ": " << emitted.status().message();
    for (Index turn = 0; turn < shapes; ++turn) {
      const bool computes = turn < 4;  // The others are larger, and only checked.
      problem.batch = draws.up_to(turn == 0 || !computes ? 3 : 1);
      problem.queries = draws.size(decodes ? 4 : computes ? 150 : 500);
      problem.keys =
          turn % 4 == 1 ? problem.queries : draws.size(decodes || !computes ? 2500 : 600);
      const Status status =
          computes ? run_attention(*emitted, emitted->kernel().text(), problem)
                   : emitted->tiling(problem.queries, problem.keys, problem.batch).status();
      if (test::fails_with(status, "emit one for this shape")) {
        ++refused;
        const Result<DeviceAttention> own = emit(problem, settings);
        EXPECT_TRUE(own.ok() && own->tiling(problem.queries, problem.keys, problem.batch).ok());
      } else {
        EXPECT_EQ(status.message(), "") << "seed " << seed << ": " << problem.queries
                                        << " queries, " << problem.keys << " keys";
      }
    }
  }
  EXPECT_LE(refused, ceil_div(shapes * kernels, 50));
}

TEST(EmitAttention, ASequenceGrowsPastTheEndsOfTilesSeveralTokensAtATime) {
  const auto emitted = emit(AttentionProblem{2, 8, 4, 999, 128, 2, 128, true});
  ASSERT_TRUE(emitted.ok()) << emitted.status().message();
  for (Index step = 0; step < 24; ++step) {
    const Index keys = (512 << step / 6) + step % 6 - 1;
    for (const Index queries : {1, 3, 4})
      EXPECT_EQ(emitted->tiling(queries, keys).status().message(), "") << queries << ", " << keys;
  }
}

TEST(EmitAttention, FaultsInTheTextAreCaught) {
  const std::vector<test::Fault> faults{
      {R"(pto\.\w+_flag_dyn\[<PIPE_MTE2>, <PIPE_V>.*)", "", "race in UB"},
      {R"(pto\.\w+_flag_dyn\[<PIPE_M>, <PIPE_FIX>.*)", "", "race in"},
      {R"(pto\.(sync\.set|set_intra_block) <PIPE_FIX>.*)", "", "deadlock"},
      {R"(pto\.(sync\.\w+|\w+_intra_block) .*)", "", "race in"},
      {R"(pto\.syncall.*)", "", "race in"},
      {R"(pto\.trowsum)", "pto.trowmax", "and not"},
      {R"(cmp lt)", "cmp le", "and not"}};
  for (const char* chip : {"atlas-a2", "ascend-950"}) {
    SCOPED_TRACE(chip);
    const AttentionProblem problem{1, 2, 3, 700, 32, 1, 32, true};
    const Result<DeviceAttention> emitted =
        emit(problem, {chip, {.block = GemmShape{16, 64, 64}, .workers = 3}});
    ASSERT_TRUE(emitted.ok()) << emitted.status().message();
    test::expect_caught(faults, emitted->kernel().text(), [&](const std::string& text) {
      return run_attention(*emitted, text, problem);
    });
  }
}

TEST(EmitAttention, WhatItCannotServeIsRefusedByName) {
  using test::fails_with;
  EXPECT_TRUE(fails_with(
      emit(AttentionProblem{
               .batch = 1, .heads = 2, .queries = 1, .keys = 64, .head_size = 16, .block_size = 16})
          .status(),
      "paged attention"));
  EXPECT_TRUE(
      fails_with(emit(AttentionProblem{1, 3, 1, 64, 16, 2}).status(), "2 heads must divide"));
  const auto decoding = emit(AttentionProblem{1, 8, 1, 64, 16, 1}, {.choice = {.workers = 1}});
  ASSERT_TRUE(decoding.ok()) << decoding.status().message();
  EXPECT_TRUE(fails_with(decoding->tiling(3, 64).status(), "is for decoding, and takes up to 2"));
  EXPECT_TRUE(fails_with(decoding->tiling(1, 0).status(), "at least 1"));
}

}  // namespace
}  // namespace tilewright::ops::aicore
