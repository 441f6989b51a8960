// Checkpoints of random bytes, in which one size, type or setting may be wrong.

#include "support/hostile.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::test {
namespace {

/// Makes a checkpoint's parts as they are asked for, but for a few. It owns them.
class Forger {
 public:
  explicit Forger(Draws& draws) : draws_(draws), odds_(draws.among(std::array{8, 20, 1000})) {}

  bool has_erred() const { return erred_; }
  bool coin() { return draws_.one_in(2); }
  Index number(Index right) { return errs() ? hostile_number(draws_, right) : right; }

  /// One that would be too large is broadcast, and past every limit.
  AnyArray tensor(Index rows, Index columns, DType dtype) {
    if (errs()) dtype = static_cast<DType>(draws_.up_to(std::ssize(detail::dtype_names)) - 1);
    std::array shape{number(rows), number(columns)};
    std::array<Index, 2> strides{};
    Index elements = 1;
    for (std::size_t axis : {1U, 0U}) {
      if (shape[axis] > 2000 && shape[axis] < vast) shape[axis] += vast;
      if (shape[axis] < 0 || shape[axis] > 2000) continue;
      strides[axis] = std::exchange(elements, elements * shape[axis]);
    }
    ArrayLayout layout(shape, strides);
    if (errs() && elements > 0) layout = coin() ? layout.with_axis(2) : layout.without_axis(1);
    return {bytes(elements, dtype).data(), dtype, layout};
  }

  /// Floats are mostly finite.
  std::span<const u8> bytes(Index count, DType dtype = DType::u8) {
    const Index size = count * element_bytes(dtype);
    u8* const data = memory_.emplace_back(size).data<u8>();
    const int mask = is_element(dtype) && !errs() ? 0xbf : 0xff;
    for (Index i = 0; i < size; ++i) data[i] = static_cast<u8>(draws_.up_to(256) & mask);
    return {data, static_cast<std::size_t>(size)};
  }

  /// Often none.
  std::span<const Index> g_idx(Index k, Index groups) {
    if (coin()) return {};
    g_idx_.resize(static_cast<std::size_t>(errs() ? k + 1 : k));
    for (Index& group : g_idx_) group = draws_.up_to(groups) - 1;
    g_idx_.back() = number(g_idx_.back());
    return g_idx_;
  }

 private:
  static constexpr Index vast = Index{1} << 37;

  bool errs() {
    const bool now = draws_.one_in(odds_);
    erred_ |= now;
    return now;
  }

  Draws& draws_;
  Index odds_;
  bool erred_ = false;
  std::vector<GuardedMemory> memory_;
  std::vector<Index> g_idx_;
};

Result<ops::Weights> forged_gguf(Draws& draws, Forger& forge) {
  using Type = std::tuple<const char*, Index, Index>;
  const auto [name, depth, bytes] = draws.among(std::array<Type, 24>{
      {{"Q4_0", 32, 18},   {"Q4_1", 32, 20},     {"Q5_0", 32, 22},     {"Q5_1", 32, 24},
       {"Q8_0", 32, 34},   {"Q4_K", 256, 144},   {"Q5_K", 256, 176},   {"Q6_K", 256, 210},
       {"IQ4_NL", 32, 18}, {"MXFP4", 32, 17},    {"Q2_K", 256, 84},    {"Q3_K", 256, 110},
       {"IQ1_S", 256, 50}, {"IQ1_M", 256, 56},   {"IQ2_XXS", 256, 66}, {"IQ2_XS", 256, 74},
       {"IQ2_S", 256, 82}, {"IQ3_XXS", 256, 98}, {"IQ3_S", 256, 110},  {"IQ4_XS", 256, 136},
       {"TQ1_0", 256, 54}, {"TQ2_0", 256, 66},   {"NVFP4", 64, 36},    {"BF16", 1, 2}}});
  const Index n = draws.up_to(20);
  const Index blocks = draws.up_to(2);
  const auto raw = forge.bytes(n * blocks * bytes);
  return ops::pack_gguf(raw, name, forge.number(n), forge.number(blocks * depth));
}

Result<ops::Weights> forged_checkpoint(Draws& draws, Forger& forge) {
  const Index n = 8 * draws.up_to(3);
  const Index k = 32 * draws.up_to(4);
  const Index group = draws.among(std::array<Index, 5>{7, 16, 32, 48, 128});
  const Index groups = ceil_div(k, group);
  const Index bits = draws.among(std::array{4, 8});
  const Index per_word = 32 / bits;
  const DType floats = draws.among(all_dtypes);
  const auto blocks = [&](std::optional<DType> zeros) {
    return ops::BlockScales{
        forge.tensor(n / 2, groups, floats),
        zeros ? std::optional(forge.tensor(n / 2, groups, *zeros)) : std::nullopt, forge.number(2),
        forge.number(group)};
  };
  switch (draws.up_to(6)) {
    case 1:
      return ops::pack_int8(forge.tensor(n, k, DType::u8), blocks(DType::u8));
    case 2:
      return ops::pack_fp8(forge.tensor(n, k, DType::f8_e4m3), blocks({}));
    case 3:
      return ops::pack_mx(
          forge.coin() ? forge.tensor(n, k / 2, DType::u8) : forge.tensor(n, k, DType::f8_e5m2),
          forge.tensor(n, k / 32, DType::u8));
    case 4:
      return ops::pack_gptq({forge.tensor(k / per_word, n, DType::i32),
                             forge.tensor(groups, n / per_word, DType::i32),
                             forge.tensor(groups, n, floats), forge.g_idx(k, groups),
                             forge.number(bits), forge.number(forge.coin() ? group : 0)});
    case 5:
      return ops::pack_awq({forge.tensor(k, n / 8, DType::i32),
                            forge.tensor(groups, n / 8, DType::i32),
                            forge.tensor(groups, n, floats), forge.number(group)});
    default:
      return ops::pack_compressed_tensors(
          {forge.tensor(n, k / per_word, DType::i32), forge.tensor(n, groups, floats),
           forge.number(n), forge.number(k), forge.tensor(n / per_word, groups, DType::i32),
           forge.g_idx(k, groups), forge.number(bits), forge.number(group)});
  }
}

/// A slice has the same values, and a product with a row of the identity gives a column of them.
void expect_consistent(const ops::Weights& weights, Draws& draws) {
  const TestMatrix values(weights.n(), weights.k());
  ASSERT_OK(weights.dequantize(values.matrix()));
  if (weights.n() * weights.k() == 0) return;
  const Index first = draws.up_to(weights.k()) - 1;
  const Result<ops::Weights> part =
      weights.slice({0, weights.n()}, {first, draws.up_to(weights.k() - first)});
  ASSERT_OK(part.status());
  const TestMatrix cut(part->n(), part->k());
  ASSERT_OK(part->dequantize(cut.matrix()));

  const TestMatrix x =
      TestMatrix(1, weights.k()).fill([&](Index, Index j) { return j == first ? 1.0F : 0.0F; });
  const TestMatrix out(1, weights.n());
  ASSERT_OK(
      ops::linear(x.array(), weights, out.array(), {.activations = ActivationFormat::floating}));
  for (Index row = 0; row < weights.n(); ++row) {
    double size = 0;
    for (Index j = 0; j < weights.k(); ++j) size += std::abs(values(row, j));
    if (!(size < 1e30)) continue;  // Random scales may be NaN, or overflow.
    for (Index j = 0; j < cut.columns(); ++j) ASSERT_EQ(cut(row, j), values(row, first + j));
    ASSERT_NEAR(out(0, row), values(row, first), 0x1p-22 * size + 1e-35);
  }
}

TEST(FuzzedLoaders, GiveConsistentWeightsOrAnErrorThatSaysWhatMustBe) {
  std::array<int, 2> outcomes{};
  for (unsigned seed = 0; seed < trials(4000) && !HasFailure(); ++seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    Draws draws(seed);
    Forger forge(draws);
    const Result<ops::Weights> weights =
        draws.one_in(5) ? forged_gguf(draws, forge) : forged_checkpoint(draws, forge);
    ++outcomes[weights.ok() ? 0 : 1];
    if (weights.ok()) {
      expect_consistent(*weights, draws);
    } else {
      // Random bytes may also be NaN as an exponent, and a size that is not given may be unclear.
      EXPECT_TRUE(forge.has_erred() || fails_with(weights.status(), "stands for NaN") ||
                  fails_with(weights.status(), "group size"))
          << weights.status().message();
      EXPECT_NE(weights.status().code(), StatusCode::out_of_memory);
      EXPECT_NE(weights.status().message().find("; "), std::string::npos)
          << weights.status().message();
    }
  }
  EXPECT_GT(std::ranges::min(outcomes), 0);
}

}  // namespace
}  // namespace tilewright::test
