#pragma once

#include "tilewright/tile/format.hpp"

// GGUF's formats of small blocks, and what all of its formats share. `read(column, bytes)` takes
// one block as the file has it, of `source_bytes`. `write` is its inverse, into bytes that are
// zero.

namespace tilewright::formats::detail {

using tilewright::detail::read_unaligned;
using tilewright::detail::write_unaligned;

/// Splits `Count` bytes into fields of Bits bits. `codes` gets every byte's lowest field, then
/// every byte's next field, and so on.
template <int Bits, Index Count>
void split_planes(const u8* bytes, u8* codes) {
  constexpr std::uint64_t mask = ((1U << Bits) - 1) * 0x0101010101010101U;
  for (Index i = 0; i < Count; i += 8) {
    const auto eight = read_unaligned<std::uint64_t>(bytes + i);
    TILEWRIGHT_UNROLL
    for (int plane = 0; plane < 8 / Bits; ++plane)
      write_unaligned(codes + plane * Count + i, eight >> plane * Bits & mask);
  }
}

/// The inverse of `split_planes`. It takes the low Bits bits of each code.
template <int Bits, Index Count>
void join_planes(const u8* codes, u8* bytes) {
  for (Index i = 0; i < Count * 8 / Bits; ++i)
    bytes[i % Count] |= static_cast<u8>((codes[i] & ((1 << Bits) - 1)) << i / Count * Bits);
}

/// Adds field `i` of Bits bits, counting from the lowest bits of the first byte.
template <int Bits>
void set_field(u8* bytes, Index i, auto value) {
  bytes[i / (8 / Bits)] |= static_cast<u8>((value & ((1 << Bits) - 1)) << i % (8 / Bits) * Bits);
}

/// Returns one column's codes.
template <class StoredCodes>
std::array<u8, StoredCodes::depth> codes_of(const StoredCodes& codes, Index column) {
  std::array<u8, StoredCodes::depth> values;
  codes.get(column, values.data());
  return values;
}

/// Reads 32 codes, stored as four bytes of fifth bits (if Bits is 5) and then the nibbles.
template <int Bits>
void read_codes(Codes<Bits>& codes, Index column, const u8* bytes) {
  std::array<u8, unit_depth> values;
  split_planes<4, unit_depth / 2>(bytes + 4 * (Bits - 4), values.data());
  if constexpr (Bits == 5) {
    const auto fifth = read_unaligned<std::uint32_t>(bytes);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] |= static_cast<u8>((fifth >> i & 1) << 4);
  }
  codes.set(column, values.data());
}

template <int Bits>
void write_codes(const Codes<Bits>& codes, Index column, u8* bytes) {
  const auto values = codes_of(codes, column);
  join_planes<4, unit_depth / 2>(values.data(), bytes + 4 * (Bits - 4));
  for (Index i = 0; Bits == 5 && i < unit_depth; ++i) set_field<1>(bytes, i, values.data()[i] >> 4);
}

/// Returns a column of a PerColumn.
auto& at(auto& field, Index column) { return field[static_cast<std::size_t>(column)]; }

/// Reads 256 codes of 2 bits, stored as two halves of four planes each.
inline void split_two_bit_codes(const u8* bytes, u8* codes) {
  for (Index half = 0; half < 2; ++half) split_planes<2, 32>(bytes + 32 * half, codes + 128 * half);
}

inline void join_two_bit_codes(const u8* codes, u8* bytes) {
  for (Index half = 0; half < 2; ++half) join_planes<2, 32>(codes + 128 * half, bytes + 32 * half);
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

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    write_codes(codes, column, bytes + 2);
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

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    write_unaligned(bytes + 2, at(offset, column));
    write_codes(codes, column, bytes + 4);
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

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    auto values = codes_of(codes, column);
    for (u8& value : values) value ^= 0x80;
    write_unaligned(bytes + 2, values);
  }
};

struct Q4_1 : Shifted<4> {
  static constexpr std::string_view name = "q4_1";
};

struct Q5_1 : Shifted<5> {
  static constexpr std::string_view name = "q5_1";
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

  void write(Index column, u8* bytes) const {
    const int bits = at(scale, column).bits;  // The two smallest scales are subnormal.
    bytes[0] = static_cast<u8>(bits >= 0x80 ? (bits >> 7) + 1 : bits >> 6);
    write_codes(codes, column, bytes + 1);
  }
};

/// Mxfp4's levels, with a scale for each 16 that is an e4m3 float without a sign.
struct Nvfp4 {
  static constexpr std::string_view name = "nvfp4";
  static constexpr std::array<i8, 16> levels = Mxfp4::levels;
  static constexpr Index group = 16;
  static constexpr Index source_bytes = 36;

  PerColumn<u8> scales[4];
  Codes<4, 64> codes;

  static constexpr std::tuple fields{&Nvfp4::scales};

  /// A bias of 8, where e4m3 has 7, halves the scale.
  template <class V>
  TILEWRIGHT_INLINE Scale<V> scaling(Index number, Index column) const {
    return {arch::detail::widen_magnitude<8>(V::widen(scales[number].data() + column).shifted(20))};
  }

  void read(Index column, const u8* bytes) {
    u8 values[64];
    for (Index i = 0; i < 4; ++i) {
      // GGUF ignores the top bit, and reads e4m3's positive NaN as zero.
      at(scales[i], column) = bytes[i] == 0x7f ? u8{0} : static_cast<u8>(bytes[i] & 0x7f);
      split_planes<4, 8>(bytes + 4 + 8 * i, values + 16 * i);
    }
    codes.set(column, values);
  }

  void write(Index column, u8* bytes) const {
    const auto values = codes_of(codes, column);
    for (Index i = 0; i < 4; ++i) {
      // 0x7f came from the negative NaN, which GGUF reads as a number.
      bytes[i] = at(scales[i], column) == 0x7f ? u8{0xff} : at(scales[i], column);
      join_planes<4, 8>(values.data() + 16 * i, bytes + 4 + 8 * i);
    }
  }
};

}  // namespace tilewright::formats::detail
