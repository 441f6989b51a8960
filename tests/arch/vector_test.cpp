#include <numeric>

#include "support/matrix.hpp"
#include "support/targets.hpp"
#include "tilewright/tile/lanes.hpp"

namespace tilewright::test {
namespace {

bool same_value(f32 x, f32 y) {
  return std::isnan(x) ? std::isnan(y)
                       : std::bit_cast<std::uint32_t>(x) == std::bit_cast<std::uint32_t>(y);
}

/// Every value of T, and the f32 values on and around each tie.
template <class Target, class T>
void expect_conversions_as_scalars() {
  std::vector<T> narrow;
  std::vector<f32> wide;
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    narrow.push_back(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
    const std::uint32_t tie =
        std::bit_cast<std::uint32_t>(f32(narrow.back())) + (std::same_as<T, f16> ? 0x1000 : 0x8000);
    for (const std::uint32_t word : {tie - 1, tie, tie + 1})
      wide.push_back(std::bit_cast<f32>(word));
  }
  const auto convert = [](const auto& from, auto to) {
    tile::copy<Target>(row_major(from.data(), 1, std::ssize(from)),
                       row_major(to.data(), 1, std::ssize(to)));
    return to;
  };
  const auto widened = convert(narrow, std::vector<f32>(narrow.size()));
  for (std::size_t i = 0; i < narrow.size(); ++i)
    ASSERT_TRUE(same_value(widened[i], f32(narrow[i]))) << i;
  const auto narrowed = convert(wide, std::vector<T>(wide.size()));
  for (std::size_t i = 0; i < wide.size(); ++i)
    ASSERT_TRUE(same_value(f32(narrowed[i]), f32(T(wide[i])))) << wide[i];
}

TEST(Vector, ConvertsAsScalarsDo) {
  for_each_target([]<class Target>(Target) {
    expect_conversions_as_scalars<Target, f16>();
    expect_conversions_as_scalars<Target, bf16>();
  });
}

template <class Target, class T>
void expect_every_byte_widens_as_a_scalar() {
  std::array<T, 256> narrow;
  for (std::size_t bits = 0; bits < narrow.size(); ++bits)
    narrow[bits] = std::bit_cast<T>(static_cast<u8>(bits));
  std::array<f32, 256> wide;
  tile::copy<Target>(row_major(std::as_const(narrow).data(), 1, 256),
                     row_major(wide.data(), 1, 256));
  for (std::size_t bits = 0; bits < narrow.size(); ++bits)
    ASSERT_TRUE(same_value(wide[bits], f32(narrow[bits]))) << bits;
}

TEST(Vector, Widens8BitFloatsAsScalarsDo) {
  for_each_target([]<class Target>(Target) {
    expect_every_byte_widens_as_a_scalar<Target, f8_e4m3>();
    expect_every_byte_widens_as_a_scalar<Target, f8_e5m2>();
  });
}

TEST(Vector, PartialLoadsAndStoresStopAtTheLastElement) {
  for_each_target([]<class Target>(Target) {
    for (const DType dtype : all_dtypes) {
      for (Index count = 1; count <= 17; ++count) {
        const TestMatrix in = TestMatrix(1, count, dtype).randomize(1);
        const TestMatrix out(1, count, dtype);
        with_element(dtype,
                     [&]<class T>(T) { tile::copy<Target>(in.matrix<T>(), out.matrix<T>()); });
        EXPECT_TRUE(
            matches(out, [&](Index row, Index column) { return Expected{in(row, column)}; }));
      }
    }
  });
}

TEST(Vector, TransposesAndSumsLanes) {
  for_each_target([]<class Target>(Target) {
    using V = typename Target::Vector;
    constexpr std::size_t lanes = V::lanes;
    std::array<f32, lanes * lanes> values;
    std::iota(values.begin(), values.end(), 0.0F);
    f32 sum = 0;
    Target::enter([&]() TILEWRIGHT_INLINE {
      std::array<V, lanes> square;
      for (std::size_t i = 0; i < lanes; ++i) square[i] = V::load(&values[i * lanes]);
      sum = sum_lanes(square[0]);
      V::transpose(square);
      for (std::size_t i = 0; i < lanes; ++i) square[i].store(&values[i * lanes]);
    });
    EXPECT_EQ(2 * sum, lanes * (lanes - 1));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::size_t source = i % lanes * lanes + i / lanes;
      EXPECT_EQ(values[i], static_cast<f32>(source));
    }
  });
}

TEST(Targets, KeepTheirNumbersAndCompareInRisingOrder) {
  for (int number = 0;
       const Isa isa :
       {Isa::portable, Isa::neon, Isa::avx2, Isa::avx512, Isa::avx512_bf16, Isa::neon_dot,
        Isa::neon_i8mm, Isa::neon_bf16, Isa::avx_vnni, Isa::avx512_vnni, Isa::amx}) {
    EXPECT_EQ(static_cast<int>(isa), number++);
  }
  EXPECT_TRUE(Isa::neon_bf16 < Isa::avx2 && Isa::avx_vnni <= Isa::avx512);
  EXPECT_TRUE(Isa::avx512_bf16 > Isa::avx512_vnni && Isa::amx >= Isa::avx512_bf16);
}

TEST(Targets, ACapAdmitsNothingAboveIt) {
  for (const Isa isa : available_isas()) EXPECT_EQ(*AllTargets::choose(isa), isa);
  EXPECT_EQ(*AllTargets::choose(Isa::amx), available_isas().front());
  EXPECT_TRUE(fails_with(parse_isa("sse9").status(), "'sse9'; it must be one of portable, neon"));
}

/// Runs under an emulator or a stand-in say which target they are there to test.
TEST(Targets, TheExpectedOneIsChosen) {
  const char* expected = std::getenv("TILEWRIGHT_TEST_EXPECTED_ISA");
  if (expected == nullptr) GTEST_SKIP() << "any target will do";
  EXPECT_EQ(name_of(available_isas().front()), expected);
}

}  // namespace
}  // namespace tilewright::test
