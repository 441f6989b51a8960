// The bf16 atoms and matrix units, on shapes that cover whole tiles and leave edges.

#include "support/draws.hpp"
#include "support/targets.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::test {
namespace {

constexpr std::array<GemmShape, 6> shapes{
    {{1, 40, 65}, {16, 32, 32}, {39, 81, 75}, {70, 33, 301}, {4, 7, 9}, {51, 50, 34}}};

TestMatrix product_with_packed(const TestMatrix& a, const TestMatrix& b, const Context& context) {
  TestMatrix out(a.rows(), b.columns());
  EXPECT_OK(ops::linear(a.array(), *ops::pack(b.array().transposed()), out.array(),
                        {.execution = {context}}));
  return out;
}

TEST(Bf16Units, MultiplyBf16Exactly) {
  for (const Isa isa : available_isas()) {
    Draws draws(1);
    for (const auto [m, n, k] : shapes) {
      const TestMatrix a = draws.random(m, k, DType::bf16);
      const TestMatrix b = draws.random(k, n, DType::bf16);
      EXPECT_TRUE(is_product(product_with_packed(a, b, {.isa = isa}), a, b)) << name_of(isa);
    }
  }
#ifdef TILEWRIGHT_X86_STAND_IN
  EXPECT_GT(AmxStandIn::products, 0);
#endif
}

#ifdef __x86_64__
TEST(Bf16Units, LeaveTheCallersTilesConfiguredAsTheyWere) {
  if (!arch::Amx::available()) GTEST_SKIP() << "this CPU has no AMX";
  const auto configuration = [] {
    std::array<u8, 64> bytes;
    arch::detail::AmxInstructions::read_configuration(bytes.data());
    return bytes;
  };
  const auto multiply = [] {
    Draws draws(3);
    product_with_packed(draws.random(16, 32, DType::bf16), draws.random(32, 32, DType::bf16),
                        {.isa = Isa::amx});
  };
  multiply();
  EXPECT_EQ(configuration(), (std::array<u8, 64>{}));
  const arch::detail::AmxUnit<i8> callers(5, 7, 12);
  const auto before = configuration();
  multiply();
  EXPECT_EQ(configuration(), before);
}
#endif

TEST(Bf16Units, TakeWiderOperandsOnlyInFastMath) {
  for (const Isa isa : available_isas()) {
    Draws draws(2);
    for (const auto [m, n, k] : std::span(shapes).subspan(1)) {
      SCOPED_TRACE(::testing::Message() << name_of(isa) << ", " << m << "x" << n << "x" << k);
      const TestMatrix a = draws.random(m, k, DType::f32);
      const TestMatrix b = draws.random(k, n, m % 2 == 0 ? DType::f32 : DType::f16);
      const auto as_multiplied = [&](const TestMatrix& x) {
        return has_bf16_unit(isa) ? rounded_to_bf16(x) : x;
      };
      const Context fast{.isa = isa, .fast_math = true};
      EXPECT_TRUE(is_product(product_with_packed(a, b, {.isa = isa}), a, b));
      EXPECT_TRUE(is_product(product_with_packed(a, b, fast), as_multiplied(a), as_multiplied(b)));

      const TestMatrix out(m, n);
      ASSERT_OK(ops::matmul(a.array(), b.array(), out.array(),
                            {.execution = {fast, {.pipeline = "preload"}}}));
      EXPECT_TRUE(is_product(out, as_multiplied(a), as_multiplied(b)));
    }
  }
}

}  // namespace
}  // namespace tilewright::test
