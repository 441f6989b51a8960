#pragma once

#include "tilewright/weights/formats/gguf.hpp"

// GGUF's K formats and IQ4_XS: super-blocks in which each weight has a code of its own.

namespace tilewright::formats::detail {

/// Gives each of 32 codes High bits above its Low ones, from bit `first` on of its own byte.
template <int Low, int High>
void add_high_bits(const u8* bytes, int first, u8* codes) {
  constexpr std::uint64_t mask = ((1U << High) - 1) * 0x0101010101010101U;
  for (Index i = 0; i < unit_depth; i += 8) {
    const std::uint64_t high = read_unaligned<std::uint64_t>(bytes + i) >> first & mask;
    write_unaligned(codes + i, read_unaligned<std::uint64_t>(codes + i) | high << Low);
  }
}

/// The inverse of `add_high_bits`.
template <int Low>
void write_high_bits(const u8* codes, int first, u8* bytes) {
  for (Index i = 0; i < unit_depth; ++i) bytes[i] |= static_cast<u8>(codes[i] >> Low << first);
}

/// GGUF subtracts a super-block's offset, where ours is added.
inline f16 negated(f16 offset) {
  offset.bits ^= 0x8000;
  return offset;
}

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
    at(offset, column) = negated(read_unaligned<f16>(bytes + 2));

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
      split_planes<4, 32>(bytes + source_bytes - 128 + 32 * i, values + 64 * i);
    for (int group = 0; Bits == 5 && group < 8; ++group)
      add_high_bits<4, 1>(bytes + 16, group, values + 32 * group);
    codes.set(column, values);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    write_unaligned(bytes + 2, negated(at(offset, column)));
    for (Index i = 0; i < 4; ++i) {
      const int last_scale = at(scales[i + 4], column), last_offset = at(offsets[i + 4], column);
      bytes[4 + i] = static_cast<u8>(at(scales[i], column) | last_scale >> 4 << 6);
      bytes[8 + i] = static_cast<u8>(at(offsets[i], column) | last_offset >> 4 << 6);
      bytes[12 + i] = static_cast<u8>((last_scale & 15) | last_offset << 4);
    }
    const auto values = codes_of(codes, column);
    for (Index i = 0; i < 4; ++i)
      join_planes<4, 32>(values.data() + 64 * i, bytes + source_bytes - 128 + 32 * i);
    for (int group = 0; Bits == 5 && group < 8; ++group)
      write_high_bits<4>(values.data() + 32 * group, group, bytes + 16);
  }
};

/// 256 weights without offsets, whose scales are signed multiples of the block's.
template <int Bits, Index Group>
struct Centred {
  static constexpr Index group = Group;

  PerColumn<f16> scale;
  PerColumn<i8> scales[256 / Group];
  Codes<Bits, 256> codes;

  static constexpr std::tuple fields{&Centred::scale, &Centred::scales};

  template <class V>
  TILEWRIGHT_INLINE Scale<V> block_scaling(Index column) const {
    return {load<V>(scale, column)};
  }

  /// Sets a scale that is stored plus 32, from the lowest 4 bits of `low` and 2 bits of `high`.
  void set_six_bit_scale(Index column, Index number, int low, int high) {
    at(scales[number], column) = static_cast<i8>(((low & 15) | (high & 3) << 4) - 32);
  }
};

// NOLINTBEGIN(readability-identifier-naming): they are GGUF's names.

struct Q2_K {
  static constexpr std::string_view name = "q2_k";
  static constexpr Index group = 16;
  static constexpr Index source_bytes = 84;

  PerColumn<f16> scale;
  PerColumn<f16> offset;
  PerColumn<u8> multiples[16];  ///< A group's scale is in the low half, and its offset in the high.
  Codes<2, 256> codes;

  static constexpr std::tuple fields{&Q2_K::scale, &Q2_K::offset, &Q2_K::multiples};

  template <class V>
  TILEWRIGHT_INLINE ScaleAndOffset<V> block_scaling(Index column) const {
    return {load<V>(scale, column), load<V>(offset, column)};
  }

  template <class V>
  TILEWRIGHT_INLINE V group_scale(Index number, Index column) const {
    return V::widen(multiples[number].data() + column) & arch::from_bits<V>(15);
  }

  template <class V>
  TILEWRIGHT_INLINE V group_offset(Index number, Index column) const {
    return V::widen(multiples[number].data() + column).shifted(-4);
  }

  void read(Index column, const u8* bytes) {
    for (Index i = 0; i < 16; ++i) at(multiples[i], column) = bytes[i];
    u8 values[256];
    split_two_bit_codes(bytes + 16, values);
    codes.set(column, values);
    at(scale, column) = read_unaligned<f16>(bytes + 80);
    at(offset, column) = negated(read_unaligned<f16>(bytes + 82));
  }

  void write(Index column, u8* bytes) const {
    for (Index i = 0; i < 16; ++i) bytes[i] = at(multiples[i], column);
    join_two_bit_codes(codes_of(codes, column).data(), bytes + 16);
    write_unaligned(bytes + 80, at(scale, column));
    write_unaligned(bytes + 82, negated(at(offset, column)));
  }
};

struct Q3_K : Centred<3, 16> {
  static constexpr std::string_view name = "q3_k";
  static constexpr int zero = 4;
  static constexpr Index source_bytes = 110;

  void read(Index column, const u8* bytes) {
    u8 values[256];
    split_two_bit_codes(bytes + 32, values);
    for (int i = 0; i < 8; ++i) add_high_bits<2, 1>(bytes, i, values + 32 * i);
    codes.set(column, values);
    TILEWRIGHT_UNROLL
    for (int i = 0; i < 16; ++i)
      set_six_bit_scale(column, i, bytes[96 + i % 8] >> i / 8 * 4, bytes[104 + i % 4] >> i / 4 * 2);
    at(scale, column) = read_unaligned<f16>(bytes + 108);
  }

  void write(Index column, u8* bytes) const {
    const auto values = codes_of(codes, column);
    join_two_bit_codes(values.data(), bytes + 32);
    for (int i = 0; i < 8; ++i) write_high_bits<2>(values.data() + 32 * i, i, bytes);
    for (int i = 0; i < 16; ++i) {
      const int stored = at(scales[i], column) + 32;
      set_field<4>(bytes + 96 + i % 8, i / 8, stored);
      set_field<2>(bytes + 104 + i % 4, i / 4, stored >> 4);
    }
    write_unaligned(bytes + 108, at(scale, column));
  }
};

struct Q4_K : Nested<4> {
  static constexpr std::string_view name = "q4_k";
};

struct Q5_K : Nested<5> {
  static constexpr std::string_view name = "q5_k";
};

struct Q6_K : Centred<6, 16> {
  static constexpr std::string_view name = "q6_k";
  static constexpr int zero = 32;
  static constexpr Index source_bytes = 210;

  void read(Index column, const u8* bytes) {
    u8 values[256];
    for (Index half = 0; half < 2; ++half)
      split_planes<4, 64>(bytes + 64 * half, values + 128 * half);
    for (int i = 0; i < 8; ++i)
      add_high_bits<4, 2>(bytes + 128 + i / 4 * 32, i % 4 * 2, values + 32 * i);
    codes.set(column, values);
    for (Index i = 0; i < 16; ++i) at(scales[i], column) = static_cast<i8>(bytes[192 + i]);
    at(scale, column) = read_unaligned<f16>(bytes + 208);
  }

  void write(Index column, u8* bytes) const {
    const auto values = codes_of(codes, column);
    for (Index half = 0; half < 2; ++half)
      join_planes<4, 64>(values.data() + 128 * half, bytes + 64 * half);
    for (int i = 0; i < 8; ++i)
      write_high_bits<4>(values.data() + 32 * i, i % 4 * 2, bytes + 128 + i / 4 * 32);
    for (Index i = 0; i < 16; ++i) bytes[192 + i] = static_cast<u8>(at(scales[i], column));
    write_unaligned(bytes + 208, at(scale, column));
  }
};

struct IQ4_XS : Centred<4, 32> {
  static constexpr std::string_view name = "iq4_xs";
  static constexpr std::array<i8, 16> levels = IQ4_NL::levels;
  static constexpr Index source_bytes = 136;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    u8 values[256];
    TILEWRIGHT_UNROLL
    for (int i = 0; i < 8; ++i) {
      set_six_bit_scale(column, i, bytes[4 + i / 2] >> i % 2 * 4, bytes[2 + i / 4] >> i % 4 * 2);
      split_planes<4, 16>(bytes + 8 + 16 * i, values + 32 * i);
    }
    codes.set(column, values);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    const auto values = codes_of(codes, column);
    for (int i = 0; i < 8; ++i) {
      const int stored = at(scales[i], column) + 32;
      set_field<4>(bytes + 4, i, stored);
      set_field<2>(bytes + 2, i, stored >> 4);
      join_planes<4, 16>(values.data() + 32 * i, bytes + 8 + 16 * i);
    }
  }
};

// NOLINTEND(readability-identifier-naming)

}  // namespace tilewright::formats::detail
