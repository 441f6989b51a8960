#pragma once

#include "tilewright/tile/format.hpp"

// Formats whose groups, and the type of whose scales, are known only at run time: those of GPTQ,
// AWQ, compressed-tensors, W8A8 and FP8.

namespace tilewright::formats::detail {

/// Without zero points, zero is the middle code. A group is a multiple of Group weights.
template <int Bits, bool ZeroPoints, Index Group = unit_depth>
struct GroupedIntegers : SharedScales<ZeroPoints> {
  static constexpr std::string_view name = Bits == 4 ? "int4" : "int8";
  static constexpr int zero = ZeroPoints ? 0 : 1 << (Bits - 1);
  static constexpr Index group = Group;

  Codes<Bits> codes;
};

/// Codes that are 8-bit floats. They are stored in 16-bit pairs, and a few operations convert
/// either one to an f16.
template <class T>
class FloatCodes {
  static constexpr bool e4m3 = std::same_as<T, f8_e4m3>;

 public:
  static constexpr int bits = 8;
  static constexpr Index depth = unit_depth;

  /// What `line` must be multiplied by.
  static constexpr f32 factor = e4m3 ? 256 : 1;

  void set(Index column, const u8* codes) {
    for (Index k = 0; k < depth; ++k)
      pairs_[k / 2][2 * column + k % 2] = static_cast<u8>(codes[k] + raised);
  }

  void get(Index column, u8* codes) const {
    for (Index k = 0; k < depth; ++k)
      codes[k] = static_cast<u8>(pairs_[k / 2][2 * column + k % 2] - raised);
  }

  /// Decodes weight 8 × `eight` + `rest` of each column.
  TILEWRIGHT_INLINE void line(Index eight, Index rest, PerColumn<f16>& values) const {
    using Halves = std::uint16_t __attribute__((vector_size(32)));
    using SignedHalves = std::int16_t __attribute__((vector_size(32)));
    Halves halves;
    std::memcpy(&halves, pairs_[4 * eight + rest / 2], sizeof halves);
    if (rest % 2 == 0) halves <<= 8;
    if constexpr (e4m3) {
      halves =
          (reinterpret_cast<Halves>(reinterpret_cast<SignedHalves>(halves) >> 1) & 0xbf80) - 0x80;
    } else if (rest % 2 == 1) {
      halves &= 0xff00;
    }
    std::memcpy(static_cast<void*>(values.data()), &halves, sizeof halves);
  }

 private:
  /// An e4m3 code is stored plus one. Its NaN then has a magnitude of 0, and subtracting the one
  /// from the f16 borrows through the exponent, which gives an f16 NaN.
  static constexpr int raised = e4m3 ? 1 : 0;

  u8 pairs_[depth / 2][2 * tile::panel_width];
};

template <class T>
struct GroupedFloats : SharedScales<false> {
  static constexpr std::string_view name = std::same_as<T, f8_e4m3> ? "fp8_e4m3" : "fp8_e5m2";

  FloatCodes<T> codes;
};

}  // namespace tilewright::formats::detail
