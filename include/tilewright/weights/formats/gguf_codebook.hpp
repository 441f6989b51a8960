#pragma once

#include "tilewright/tile/compressed_codes.hpp"
#include "tilewright/weights/formats/gguf.hpp"
#include "tilewright/weights/formats/gguf_grids.hpp"

// GGUF's IQ1, IQ2 and IQ3 formats, in which each 4 or 8 weights are an entry of a codebook.

namespace tilewright::formats::detail {

/// The entries of a grid of Length codes each, as CodebookCodes needs them.
template <const auto& Grid, int Length>
inline constexpr auto entries_of = [] {
  constexpr int width = 16 / Length;
  std::array<std::uint32_t, Grid.size()> entries{};
  for (std::size_t entry = 0; entry < entries.size(); ++entry) {
    const std::uint32_t codes = Grid[entry];
    for (int i = 0; i < Length; ++i)
      entries[entry] |= (codes >> i * width & ((1U << width) - 1)) << (i % 4 * 8 + i / 4 * 4);
  }
  return entries;
}();

/// IQ1 adds 1/8 to an entry's weights, or subtracts it. The second choice is a second copy of the
/// grid, with codes that are 3 higher.
inline constexpr auto iq1_entries = [] {
  constexpr auto& grid = entries_of<iq1_grid, 8>;
  std::array<std::uint32_t, 2 * grid.size()> entries{};
  for (std::size_t i = 0; i < entries.size(); ++i)
    entries[i] = grid[i % grid.size()] + (i < grid.size() ? 0 : 0x33333333);
  return entries;
}();

/// Returns the levels of codes whose top bit is a sign.
constexpr std::array<i8, 16> with_signs(const std::array<i8, 8>& magnitudes) {
  std::array<i8, 16> levels{};
  for (std::size_t i = 0; i < levels.size(); ++i)
    levels[i] = static_cast<i8>(i < 8 ? magnitudes[i] : -magnitudes[i - 8]);
  return levels;
}

/// Returns field `i` of Bits bits, counting from the lowest bits of the first byte.
template <int Bits>
int field(const u8* bytes, int i) {
  return bytes[i / (8 / Bits)] >> i % (8 / Bits) * Bits & ((1 << Bits) - 1);
}

/// Returns eight signs from the lowest seven bits. The eighth makes the count of negatives even.
inline u8 even_signs(std::uint32_t bits) {
  return static_cast<u8>((bits & 127) | (__builtin_parity(bits & 127) != 0 ? 128 : 0));
}

/// 256 weights with `Scales` numbers s of 4 bits. Each gives a scale of (2s + 1) / Divisor times
/// the block's. The multiply applies a scale to each Group weights.
template <class StoredCodes, Index Scales, int Divisor, Index Group = 256 / Scales>
struct OddScaled {
  static constexpr Index group = Group;

  PerColumn<f16> scale;
  PerColumn<u8> scale_pairs[Scales / 2];
  StoredCodes codes;

  static constexpr std::tuple fields{&OddScaled::scale, &OddScaled::scale_pairs};

  template <class V>
  TILEWRIGHT_INLINE Scale<V> block_scaling(Index column) const {
    return {load<V>(scale, column) * (1.0F / Divisor)};
  }

  template <class V>
  TILEWRIGHT_INLINE V group_scale(Index number, Index column) const {
    const auto own = static_cast<std::size_t>(number) / (256 / Scales / Group);
    const V pair = V::widen(scale_pairs[own / 2].data() + column);
    const V twice = pair.shifted(1).shifted(-4 * static_cast<int>(own % 2));
    return (twice & arch::from_bits<V>(30)) | arch::from_bits<V>(1);
  }

  /// Sets the scales from bytes that hold two each, the first in the low half.
  void set_scale_pairs(Index column, const u8* pairs) {
    for (auto& pair : scale_pairs) at(pair, column) = *pairs++;
  }

  /// Sets the scales to `number(0)`, `number(1)` and so on.
  void set_scales(Index column, const auto& number) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < Scales / 2; ++i)
      at(scale_pairs[i], column) = static_cast<u8>(number(2 * i) | number(2 * i + 1) << 4);
  }

  /// Reads eight words, `stride` bytes apart. Each has four times seven signs, and then a scale.
  void read_signs_and_scales(Index column, const u8* bytes, Index stride) {
    const auto word = [&](Index i) { return read_unaligned<std::uint32_t>(bytes + i * stride); };
    codes.set_signs(column, [&](int i) { return even_signs(word(i / 4) >> i % 4 * 7); });
    set_scales(column, [&](int i) { return word(i) >> 28; });
  }

  // The inverses of those.

  void write_scale_pairs(Index column, u8* pairs) const {
    for (const auto& pair : scale_pairs) *pairs++ = at(pair, column);
  }

  int scale_number(Index column, Index i) const {
    return at(scale_pairs[i / 2], column) >> i % 2 * 4 & 15;
  }

  void write_signs_and_scales(Index column, u8* bytes, Index stride) const {
    for (Index i = 0; i < 8; ++i) {
      auto word = static_cast<std::uint32_t>(scale_number(column, i)) << 28;
      for (Index j = 0; j < 4; ++j) word |= (codes.signs(column, 4 * i + j) & 127U) << 7 * j;
      write_unaligned(bytes + i * stride, word);
    }
  }
};

/// Its levels are eight times -1, 0 and 1, plus or minus 1/8.
template <Index Scales>
struct Iq1 : OddScaled<CodebookCodes<iq1_entries, 8, false>, Scales, 8> {
  static constexpr std::array<i8, 16> levels{-7, 1, 9, -9, -1, 7};
};

template <const auto& Grid, Index Scales>
struct Iq2 : OddScaled<CodebookCodes<entries_of<Grid, 8>, 8, true>, Scales, 8> {
  static constexpr std::array<i8, 16> levels = with_signs({8, 25, 43});
};

template <const auto& Grid, int Divisor, Index Group>
using Iq3 = OddScaled<CodebookCodes<entries_of<Grid, 4>, 4, true>, 8, Divisor, Group>;

// NOLINTBEGIN(readability-identifier-naming): they are GGUF's names.

struct IQ1_S : Iq1<8> {
  static constexpr std::string_view name = "iq1_s";
  static constexpr Index source_bytes = 50;

  void read(Index column, const u8* bytes) {
    // A unit's word has 3 bits for each of four indices, 3 for its scale, and the sign of its 1/8.
    const auto word = [&](Index i) -> std::uint32_t {
      return read_unaligned<std::uint16_t>(bytes + 34 + 2 * i);
    };
    codes.set_indices(column, [&](int i) {
      return bytes[2 + i] | (word(i / 4) >> i % 4 * 3 & 7) << 8 | word(i / 4) >> 15 << 11;
    });
    set_scales(column, [&](int i) { return word(i) >> 12 & 7; });
    at(scale, column) = read_unaligned<f16>(bytes);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    for (Index unit = 0; unit < 8; ++unit) {
      int word = scale_number(column, unit) << 12;
      for (Index i = 0; i < 4; ++i) {
        const int index = codes.index(column, 4 * unit + i);
        bytes[2 + 4 * unit + i] = static_cast<u8>(index);
        word |= (index >> 8 & 7) << 3 * i | index >> 11 << 15;
      }
      write_unaligned(bytes + 34 + 2 * unit, static_cast<std::uint16_t>(word));
    }
  }
};

struct IQ1_M : Iq1<16> {
  static constexpr std::string_view name = "iq1_m";
  static constexpr Index source_bytes = 56;

  void read(Index column, const u8* bytes) {
    codes.set_indices(column, [&](int i) { return bytes[i] | field<4>(bytes + 32, i) << 8; });

    // Each of four words has four scales of 3 bits, and then a quarter of the block's scale.
    const auto words = read_unaligned<std::array<std::uint16_t, 4>>(bytes + 48);
    set_scales(column, [&](int i) { return words.data()[i / 4] >> i % 4 * 3 & 7; });
    at(scale, column).bits = static_cast<std::uint16_t>(words[0] >> 12 | words[1] >> 12 << 4 |
                                                        words[2] >> 12 << 8 | words[3] >> 12 << 12);
  }

  void write(Index column, u8* bytes) const {
    for (Index i = 0; i < 32; ++i) {
      bytes[i] = static_cast<u8>(codes.index(column, i));
      set_field<4>(bytes + 32, i, codes.index(column, i) >> 8);
    }
    for (Index i = 0; i < 4; ++i) {
      int word = at(scale, column).bits >> 4 * i << 12;
      for (Index j = 0; j < 4; ++j) word |= scale_number(column, 4 * i + j) << 3 * j;
      write_unaligned(bytes + 48 + 2 * i, static_cast<std::uint16_t>(word));
    }
  }
};

struct IQ2_XXS : Iq2<iq2_xxs_grid, 8> {
  static constexpr std::string_view name = "iq2_xxs";
  static constexpr Index source_bytes = 66;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    codes.set_indices(column, [&](int i) { return bytes[2 + i / 4 * 8 + i % 4]; });
    read_signs_and_scales(column, bytes + 6, 8);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    for (Index i = 0; i < 32; ++i)
      bytes[2 + i / 4 * 8 + i % 4] = static_cast<u8>(codes.index(column, i));
    write_signs_and_scales(column, bytes + 6, 8);
  }
};

struct IQ2_XS : Iq2<iq2_xs_grid, 16> {
  static constexpr std::string_view name = "iq2_xs";
  static constexpr Index source_bytes = 74;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    const auto word = [&](int i) { return read_unaligned<std::uint16_t>(bytes + 2 + 2 * i); };
    codes.set_indices(column, [&](int i) { return word(i) & 511; });
    codes.set_signs(column, [&](int i) { return even_signs(word(i) >> 9); });
    set_scale_pairs(column, bytes + 66);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    for (Index i = 0; i < 32; ++i) {
      const int word = codes.index(column, i) | codes.signs(column, i) << 9;
      write_unaligned(bytes + 2 + 2 * i, static_cast<std::uint16_t>(word));
    }
    write_scale_pairs(column, bytes + 66);
  }
};

struct IQ2_S : Iq2<iq2_s_grid, 16> {
  static constexpr std::string_view name = "iq2_s";
  static constexpr Index source_bytes = 82;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    codes.set_indices(column, [&](int i) { return bytes[2 + i] | field<2>(bytes + 66, i) << 8; });
    codes.set_signs(column, [&](int i) { return bytes[34 + i]; });
    set_scale_pairs(column, bytes + 74);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    for (Index i = 0; i < 32; ++i) {
      bytes[2 + i] = static_cast<u8>(codes.index(column, i));
      bytes[34 + i] = codes.signs(column, i);
      set_field<2>(bytes + 66, i, codes.index(column, i) >> 8);
    }
    write_scale_pairs(column, bytes + 74);
  }
};

/// Its levels are half of GGUF's, and are multiplied in groups of 16, so that sums fit in 16 bits.
struct IQ3_XXS : Iq3<iq3_xxs_grid, 2, 16> {
  static constexpr std::string_view name = "iq3_xxs";
  static constexpr std::array<i8, 16> levels = with_signs({2, 6, 10, 14, 18, 22, 26, 31});
  static constexpr Index source_bytes = 98;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    codes.set_indices(column, [&](int i) { return bytes[2 + i]; });
    read_signs_and_scales(column, bytes + 66, 4);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    for (Index i = 0; i < 64; ++i) bytes[2 + i] = static_cast<u8>(codes.index(column, i));
    write_signs_and_scales(column, bytes + 66, 4);
  }
};

struct IQ3_S : Iq3<iq3_s_grid, 1, 32> {
  static constexpr std::string_view name = "iq3_s";
  static constexpr std::array<i8, 16> levels = with_signs({1, 3, 5, 7, 9, 11, 13, 15});
  static constexpr Index source_bytes = 110;

  void read(Index column, const u8* bytes) {
    at(scale, column) = read_unaligned<f16>(bytes);
    codes.set_indices(column, [&](int i) { return bytes[2 + i] | field<1>(bytes + 66, i) << 8; });
    codes.set_signs(column, [&](int i) { return bytes[74 + i]; });
    set_scale_pairs(column, bytes + 106);
  }

  void write(Index column, u8* bytes) const {
    write_unaligned(bytes, at(scale, column));
    for (Index i = 0; i < 64; ++i) {
      bytes[2 + i] = static_cast<u8>(codes.index(column, i));
      set_field<1>(bytes + 66, i, codes.index(column, i) >> 8);
    }
    for (Index i = 0; i < 32; ++i) bytes[74 + i] = codes.signs(column, i);
    write_scale_pairs(column, bytes + 106);
  }
};

// NOLINTEND(readability-identifier-naming)

}  // namespace tilewright::formats::detail
