#include "tilewright/core/element.hpp"

#include "support/matrix.hpp"

namespace tilewright::test {
namespace {

template <class T>
f32 value_of(int bits) {
  return static_cast<f32>(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
}

template <class T>
void expect_rounding_to_nearest_even(int infinity_bits) {
  for (int bits = 0; bits + 1 < infinity_bits; ++bits) {
    const f32 low = value_of<T>(bits);
    const f32 middle = low + (value_of<T>(bits + 1) - low) / 2;
    ASSERT_EQ(T(low).bits, bits);
    ASSERT_EQ(T(-low).bits, bits | 0x8000);
    ASSERT_EQ(T(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(T(middle).bits, bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(middle, infinity)).bits, bits + 1);
  }
  EXPECT_EQ(T(std::numeric_limits<f32>::max()).bits, infinity_bits);
  EXPECT_EQ(value_of<T>(infinity_bits), infinity);
  for (const std::uint32_t word : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(static_cast<f32>(T(std::bit_cast<f32>(word)))));
  }
}

TEST(Element, HalfTypesRoundToNearestEven) {
  expect_rounding_to_nearest_even<f16>(0x7c00);
  expect_rounding_to_nearest_even<bf16>(0x7f80);
}

TEST(Element, HalfTypesHaveTheStandardsValues) {
  EXPECT_EQ(value_of<f16>(0x0001), 0x1p-24F);
  EXPECT_EQ(value_of<f16>(0x3c00), 1);
  EXPECT_EQ(value_of<f16>(0xfbff), -65504);
  EXPECT_EQ(f16(65519.0F).bits, 0x7bff);
  EXPECT_EQ(f16(65520.0F).bits, 0x7c00);
  EXPECT_EQ(value_of<bf16>(0xc049), -3.140625F);
}

}  // namespace
}  // namespace tilewright::test
