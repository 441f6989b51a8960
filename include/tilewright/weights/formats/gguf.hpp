#pragma once

#include "tilewright/tile/format.hpp"

// GGUF's formats. `read(column, bytes)` takes one block as the file has it, of `source_bytes`.

namespace tilewright::formats::detail {

using tilewright::detail::read_unaligned;

/// `count` bytes hold the first codes in their low halves, and as many more in their high halves.
inline void split_nibbles(const u8* bytes, Index count, u8* codes) {
  for (Index i = 0; i < count; i += 8) {
    const auto eight = read_unaligned<std::uint64_t>(bytes + i);
    tilewright::detail::write_unaligned(codes + i, eight & 0x0f0f0f0f0f0f0f0f);
    tilewright::detail::write_unaligned(codes + count + i, eight >> 4 & 0x0f0f0f0f0f0f0f0f);
  }
}

/// Gives each of 32 codes `width` bits above its four, from bit `first` on of its own byte.
inline void add_high_bits(const u8* bytes, int first, int width, u8* codes) {
  const std::uint64_t mask = ((1U << width) - 1) * 0x0101010101010101U;
  for (Index i = 0; i < unit_depth; i += 8) {
    const std::uint64_t high = read_unaligned<std::uint64_t>(bytes + i) >> first & mask;
    tilewright::detail::write_unaligned(codes + i,
                                        read_unaligned<std::uint64_t>(codes + i) | high << 4);
  }
}

/// Reads 32 codes, stored as four bytes of fifth bits (if Bits is 5) and then the nibbles.
template <int Bits>
void read_codes(Codes<Bits>& codes, Index column, const u8* bytes) {
  std::array<u8, unit_depth> values;
  split_nibbles(bytes + 4 * (Bits - 4), unit_depth / 2, values.data());
  if constexpr (Bits == 5) {
    const auto fifth = read_unaligned<std::uint32_t>(bytes);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] |= static_cast<u8>((fifth >> i & 1) << 4);
  }
  codes.set(column, values.data());
}

template <class T>
T& at(PerColumn<T>& field, Index column) {
  return field[static_cast<std::size_t>(column)];
}

/// 32 weights with one scale.
template <int Bits, class ScaleType = f16>
struct Scaled {
  PerColumn<ScaleType> scale;
  Codes<Bits> codes;

  static constexpr std::tuple fields{&Scaled::scale};
  static constexpr Index source_bytes = 2 + 4 * Bits;

  template <class V>
  TILEWRIGHT_INLINE Scale<V> scaling(Index /*group*/, Index column) const {
    return {load<V>(scale, column)};
  }

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    read_codes(codes, column, bytes + 2);
  }
};

/// 32 weights with a scale and an offset.
template <int Bits>
struct Shifted {
  PerColumn<f16> scale;
  PerColumn<f16> offset;
  Codes<Bits> codes;

  static constexpr std::tuple fields{&Shifted::scale, &Shifted::offset};
  static constexpr Index source_bytes = 4 + 4 * Bits;

  template <class V>
  TILEWRIGHT_INLINE ScaleAndOffset<V> scaling(Index /*group*/, Index column) const {
    return {load<V>(scale, column), load<V>(offset, column)};
  }

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    at(offset, column) = read_unaligned<f16>(bytes + 2);
    read_codes(codes, column, bytes + 4);
  }
};

/// 256 weights, whose eight scales and offsets are 6-bit multiples of the block's.
template <int Bits>
struct Nested {
  PerColumn<f16> scale;
  PerColumn<f16> offset;
  PerColumn<u8> scales[8];
  PerColumn<u8> offsets[8];
  Codes<Bits, 256> codes;

  static constexpr std::tuple fields{&Nested::scale, &Nested::offset, &Nested::scales,
                                     &Nested::offsets};
  static constexpr Index source_bytes = 16 + 32 * Bits;

  template <class V>
  TILEWRIGHT_INLINE ScaleAndOffset<V> block_scaling(Index column) const {
    return {load<V>(scale, column), load<V>(offset, column)};
  }

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    at(offset, column) = read_unaligned<f16>(bytes + 2);
    at(offset, column).bits ^= 0x8000;  // GGUF subtracts its offset, so negate it.

    // The last four scales and offsets keep their top bits in the bytes of the first four.
    for (Index i = 0; i < 4; ++i) {
      const int first_scale = bytes[4 + i], first_offset = bytes[8 + i], rest = bytes[12 + i];
      at(scales[i], column) = static_cast<u8>(first_scale & 63);
      at(offsets[i], column) = static_cast<u8>(first_offset & 63);
      at(scales[i + 4], column) = static_cast<u8>((rest & 15) | first_scale >> 6 << 4);
      at(offsets[i + 4], column) = static_cast<u8>(rest >> 4 | first_offset >> 6 << 4);
    }

    u8 values[256];
    for (Index i = 0; i < 4; ++i)
      split_nibbles(bytes + source_bytes - 128 + 32 * i, 32, values + 64 * i);
    for (int group = 0; Bits == 5 && group < 8; ++group)
      add_high_bits(bytes + 16, group, 1, values + 32 * group);
    codes.set(column, values);
  }
};

// NOLINTBEGIN(readability-identifier-naming): they are GGUF's names.

struct Q4_0 : Scaled<4> {
  static constexpr std::string_view name = "q4_0";
  static constexpr int zero = 8;
};

struct Q5_0 : Scaled<5> {
  static constexpr std::string_view name = "q5_0";
  static constexpr int zero = 16;
};

struct Q8_0 : Scaled<8> {
  static constexpr std::string_view name = "q8_0";
  static constexpr int zero = 128;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    auto values = read_unaligned<std::array<u8, unit_depth>>(bytes + 2);
    for (u8& value : values) value ^= 0x80;
    codes.set(column, values.data());
  }
};

struct Q4_1 : Shifted<4> {
  static constexpr std::string_view name = "q4_1";
};

struct Q5_1 : Shifted<5> {
  static constexpr std::string_view name = "q5_1";
};

struct Q4_K : Nested<4> {
  static constexpr std::string_view name = "q4_k";
};

struct Q5_K : Nested<5> {
  static constexpr std::string_view name = "q5_k";
};

struct Q6_K {
  static constexpr std::string_view name = "q6_k";
  static constexpr int zero = 32;
  static constexpr Index group = 16;
  static constexpr Index source_bytes = 210;

  PerColumn<f16> scale;
  PerColumn<i8> scales[16];
  Codes<6, 256> codes;

  static constexpr std::tuple fields{&Q6_K::scale, &Q6_K::scales};

  template <class V>
  TILEWRIGHT_INLINE Scale<V> block_scaling(Index column) const {
    return {load<V>(scale, column)};
  }

  void read(Index column, const u8* bytes) {
    u8 values[256];
    for (Index half = 0; half < 2; ++half)
      split_nibbles(bytes + 64 * half, 64, values + 128 * half);
    for (int i = 0; i < 8; ++i)
      add_high_bits(bytes + 128 + i / 4 * 32, i % 4 * 2, 2, values + 32 * i);
    codes.set(column, values);
    for (Index i = 0; i < 16; ++i) at(scales[i], column) = static_cast<i8>(bytes[192 + i]);
    at(scale, column) = read_unaligned<f16>(bytes + 208);
  }
};

struct IQ4_NL : Scaled<4> {
  static constexpr std::string_view name = "iq4_nl";
  static constexpr std::array<i8, 16> levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                             1,    13,   25,  38,  53,  69,  89,  113};
};

// NOLINTEND(readability-identifier-naming)

/// Its levels are twice the e2m1 floats, so that they are whole, and its scales are halved.
struct Mxfp4 : Scaled<4, bf16> {
  static constexpr std::string_view name = "mxfp4";
  static constexpr std::array<i8, 16> levels{0, 1,  2,  3,  4,  6,  8,  12,
                                             0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr Index source_bytes = 17;

  static f32 scale_for(u8 exponent) { return std::ldexp(1.0F, exponent - 128); }

  void read(Index column, const u8* bytes) {
    at(scale, column) = bf16(scale_for(bytes[0]));
    read_codes(codes, column, bytes + 1);
  }
};

}  // namespace tilewright::formats::detail
