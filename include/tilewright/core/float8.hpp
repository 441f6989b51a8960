#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace tilewright {

/// The 8-bit floats of the OCP specification. Conversion rounds to nearest, ties to even, and
/// saturates at the largest finite value.
template <int MantissaBits>
struct Float8 {
  static constexpr float largest = MantissaBits == 3 ? 448 : 57344;

  std::uint8_t bits;

  Float8() = default;

  explicit Float8(float value)
      : bits(static_cast<std::uint8_t>((std::signbit(value) ? 0x80 : 0) |
                                       narrow(std::abs(value)))) {}

  explicit operator float() const {
    const int exponent = (bits & 0x7f) >> MantissaBits;
    const int mantissa = bits & (unit - 1);
    float size = std::ldexp(static_cast<float>(mantissa + (exponent > 0 ? unit : 0)),
                            std::max(exponent, 1) - bias - MantissaBits);
    if (size > largest) {
      size = mantissa == 0 ? std::numeric_limits<float>::infinity()
                           : std::numeric_limits<float>::quiet_NaN();
    }
    return bits < 0x80 ? size : -size;
  }

 private:
  static constexpr int unit = 1 << MantissaBits;
  static constexpr int bias = (1 << (6 - MantissaBits)) - 1;

  static std::uint32_t narrow(float size) {
    constexpr int dropped = 23 - MantissaBits;
    constexpr std::uint32_t rebias = std::uint32_t{127 - bias} << 23;
    if (std::isnan(size)) return 0x7f;
    const auto word = std::bit_cast<std::uint32_t>(std::min(size, largest));
    if (word >= rebias + (1U << 23)) {
      return (word - rebias + (1U << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped;
    }
    // One ulp of `shifter` equals the subnormals' spacing, so the addition does the rounding.
    const auto shifter = std::bit_cast<float>(rebias + ((dropped + 1U) << 23));
    return std::bit_cast<std::uint32_t>(size + shifter) & 0x7f;
  }
};

using f8_e4m3 = Float8<3>;  ///< This is e4m3fn, which has no infinities.
using f8_e5m2 = Float8<2>;

}  // namespace tilewright
