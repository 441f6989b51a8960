#pragma once

#include "tilewright/tile/format.hpp"

// Types for a format's `codes` in which several weights share their bits. Each holds a super-block,
// and has Codes' `copy` and `quad`. Quads that share work repeat it in the source. The kernels are
// unrolled, so the compiler does it once, and it overlaps with the multiplies.

namespace tilewright::formats {

/// Codes of 4 bits, of which each Length consecutive ones are an entry of a codebook.
///
/// `Entries` is a std::array of 256, 512, 1024 or 4096 words of 32 bits. Code i of an entry is in
/// byte i % 4, in its low half if i < 4. If Signs, the entries' codes are below 8, and each weight
/// has a bit of its own that adds 8.
template <const auto& Entries, Index Length, bool Signs>
class CodebookCodes {
  static constexpr int index_bits = std::countr_zero(Entries.size());
  static_assert(std::has_single_bit(Entries.size()) &&
                    ((index_bits >= 8 && index_bits <= 10) || index_bits == 12),
                "A codebook has 256, 512, 1024 or 4096 entries.");
  static_assert(Length == 4 || Length == 8, "A codebook's entry has 4 or 8 codes.");

 public:
  static constexpr bool compressed = true;
  static constexpr int bits = 4;
  static constexpr Index depth = superblock_depth;

  /// Sets a column's depth / Length indices to `index(0)`, `index(1)` and so on.
  void set_indices(Index column, const auto& index) {
    // No index crosses more than two bytes.
    const Index first = std::min(column * index_bits / 8, row_bytes - 2);
    const Index shift = column * index_bits - 8 * first;
    for (int unit = 0; unit < units; ++unit) {
      TILEWRIGHT_UNROLL
      for (int i = 0; i < rows; ++i) {
        u8* const at = units_[unit] + i * row_bytes + first;
        const auto others =
            tilewright::detail::read_unaligned<std::uint16_t>(at) & ~(index_mask << shift);
        const auto own = static_cast<std::size_t>(index(unit * rows + i)) & index_mask;
        tilewright::detail::write_unaligned(at, static_cast<std::uint16_t>(others | own << shift));
      }
    }
  }

  /// Sets a column's signs. Bit j of the byte `eight(i)` is that of weight 8 × i + j.
  void set_signs(Index column, const auto& eight) requires Signs {
    static constexpr auto spread = [] {
      std::array<std::uint32_t, 256> words{};
      for (std::uint32_t byte = 0; byte < words.size(); ++byte) {
        for (int i = 0; i < 8; ++i) words[byte] |= (byte >> i & 1) << (i % 4 * 8 + i / 4 * 4 + 3);
      }
      return words;
    }();
    for (int unit = 0; unit < units; ++unit) {
      std::uint32_t word = 0;
      TILEWRIGHT_UNROLL
      for (int i = 0; i < 4; ++i) word |= spread[u8{eight(4 * unit + i)}] >> i;
      tilewright::detail::write_unaligned(units_[unit] + signs_at(column), word);
    }
  }

  /// Returns what `set_indices` was given for `i`.
  int index(Index column, Index i) const {
    return static_cast<int>(index_in(units_[i / rows] + i % rows * row_bytes, column));
  }

  /// Returns what `set_signs` was given for `i`.
  u8 signs(Index column, Index i) const requires Signs {
    const std::uint32_t word =
        tilewright::detail::read_unaligned<std::uint32_t>(units_[i / 4] + signs_at(column))
        << i % 4;
    std::uint32_t eight = 0;
    for (int j = 0; j < 8; ++j) eight |= (word >> (j % 4 * 8 + j / 4 * 4 + 3) & 1) << j;
    return static_cast<u8>(eight);
  }

  void copy(Index column, const CodebookCodes& from, Index from_column) {
    set_indices(column, [&](Index i) { return from.index(from_column, i); });
    for (Index unit = 0; Signs && unit < units; ++unit)
      std::memcpy(units_[unit] + signs_at(column), from.units_[unit] + signs_at(from_column), 4);
  }

  template <arch::Vector V>
  TILEWRIGHT_INLINE V quad(Index unit, Index number, Index column) const {
    const auto eight = static_cast<int>(number >> 1);
    const auto half = static_cast<int>(number & 1) * 4;
    V codes = entries<V>(units_[unit] + (Length == 4 ? number : eight) * row_bytes, column);
    if constexpr (Signs) {
      const V signs = arch::load_bits<V>(units_[unit] + signs_at(column));
      if constexpr (Length == 4)
        return codes | (signs.shifted(eight - half) & arch::from_bits<V>(0x08080808));
      codes = codes | (signs.shifted(eight) & arch::from_bits<V>(0x88888888));
    }
    return Length == 4 ? codes : codes.shifted(-half) & arch::from_bits<V>(0x0f0f0f0f);
  }

 private:
  static constexpr int units = depth / unit_depth;
  static constexpr int rows = unit_depth / Length;
  static constexpr Index row_bytes = tile::panel_width * index_bits / 8;
  static constexpr std::size_t index_mask = Entries.size() - 1;

  static constexpr Index signs_at(Index column) { return rows * row_bytes + 4 * column; }

  /// Four columns share each load, because loads are what bounds the lookups.
  TILEWRIGHT_INLINE static std::size_t index_in(const u8* row, Index column) {
    const Index first = column / 8 * index_bits + (column % 8 < 4 ? 0 : index_bits - 8);
    const auto word = tilewright::detail::read_unaligned<std::uint64_t>(row + first);
    return word >> (column * index_bits - 8 * first) & index_mask;
  }

  // If the codes use at most half of their bits, a word holds an entry from each half of the
  // codebook. That halves the permutes of a lookup. More than 8 are slower than loads.
  static constexpr int half_shift = 16 / Length;
  static constexpr std::uint32_t low_half = Length == 4 ? 0x0f0f0f0f : 0x33333333;
  static constexpr int pair_count = Entries.size() / 2;
  static constexpr bool has_pairs =
      pair_count <= 256 &&
      std::ranges::all_of(Entries, [](std::uint32_t entry) { return (entry & ~low_half) == 0; });
  alignas(cache_line_bytes) static constexpr auto pairs = [] {
    std::array<std::uint32_t, pair_count> words{};
    for (std::size_t i = 0; i < words.size(); ++i)
      words[i] = Entries[i] | Entries[i + words.size()] << half_shift;
    return words;
  }();

  /// Returns the entries for a vector of columns.
  template <arch::Vector V>
  TILEWRIGHT_INLINE static V entries(const u8* row, Index column) {
    if constexpr (has_pairs && requires(const V& v) { v.look_up_32(pairs.data()); }) {
      const V indices = V::template load_fields<index_bits>(row);
      const V both = permute<pair_count>(pairs.data(), indices);
      return indices.if_bit(pair_count, both.shifted(-half_shift), both) &
             arch::from_bits<V>(low_half);
    } else {
      return gather<V>(row, column, std::make_integer_sequence<Index, V::lanes>{});
    }
  }

  /// Looks up the indices' low bits in a table of Size words.
  template <int Size, arch::Vector V>
  TILEWRIGHT_INLINE static V permute(const std::uint32_t* table, const V& indices) {
    if constexpr (Size == 32) {
      return indices.look_up_32(table);
    } else {
      return indices.if_bit(Size / 2, permute<Size / 2>(table + Size / 2, indices),
                            permute<Size / 2>(table, indices));
    }
  }

  /// Loads the entries one at a time. A gather instruction was slower on AVX2.
  template <arch::Vector V, Index... Lane>
  TILEWRIGHT_INLINE static V gather(const u8* row, Index column,
                                    std::integer_sequence<Index, Lane...> /*lanes*/) {
    using Words [[gnu::vector_size(4 * V::lanes)]] = std::uint32_t;
    // Each eight columns begin at a byte, so wide vectors have constant shifts in any column.
    const u8* const eight = row + column / 8 * index_bits;
    const Words words{Entries[index_in(eight, (V::lanes < 8 ? column % 8 : 0) + Lane)]...};
    return arch::load_bits<V>(&words);
  }

  /// A unit has `rows` rows of 16 indices, and then a word of signs for each column. Shifting that
  /// word left by i puts the signs of the unit's i-th eight codes at the top of those codes.
  u8 units_[units][rows * row_bytes + (Signs ? 4 * tile::panel_width : 0)];
};

/// Codes from 0 to 2, in 1.75 bits each. Of a unit's eight quads, five share their bytes as the
/// digits of a fraction in base 3. The other three take two bits for each code.
class TernaryCodes {
 public:
  static constexpr bool compressed = true;
  static constexpr int bits = 2;
  static constexpr Index depth = superblock_depth;

  /// Sets a column's codes from `depth` bytes.
  void set(Index column, const u8* codes) {
    using tilewright::detail::read_unaligned;
    u8 numbers[unit_depth];
    u8 rest[3][unit_depth];
    for (Index at = 0; at < unit_depth; at += 4, codes += unit_depth) {
      std::uint32_t four = 0;
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < 5; ++i) four = 3 * four + read_unaligned<std::uint32_t>(codes + 4 * i);
      tilewright::detail::write_unaligned(numbers + at, four);
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < 3; ++i) std::memcpy(rest[i] + at, codes + 4 * (5 + i), 4);
    }
    for (u8& number : numbers) number = static_cast<u8>((number * 256 + 242) / 243);
    fractions_.set(column, numbers);
    for (Index i = 0; i < 3; ++i) rest_[i].set(column, rest[i]);
  }

  void get(Index column, u8* codes) const {
    u8 stored[4][unit_depth];
    fractions_.get(column, stored[0]);
    for (Index i = 0; i < 3; ++i) rest_[i].get(column, stored[1 + i]);
    for (Index at = 0; at < unit_depth; ++at) {
      u8* const own = codes + at / 4 * unit_depth + at % 4;
      for (Index i = 0, fraction = stored[0][at]; i < 5; ++i, fraction = fraction * 3 % 256)
        own[4 * i] = static_cast<u8>(fraction * 3 >> 8);
      for (Index i = 0; i < 3; ++i) own[4 * (5 + i)] = stored[1 + i][at];
    }
  }

  void copy(Index column, const TernaryCodes& from, Index from_column) {
    fractions_.copy(column, from.fractions_, from_column);
    for (Index i = 0; i < 3; ++i) rest_[i].copy(column, from.rest_[i], from_column);
  }

  template <arch::Vector V>
  TILEWRIGHT_INLINE V quad(Index unit, Index number, Index column) const {
    if (number >= 5) return rest_[number - 5].quad<V>(0, unit, column);

    // Multiplying a fraction by 9 or 3 carries its next two digits, or one, into the byte above.
    const V low_bytes = arch::from_bits<V>(0x00ff00ff);
    const auto carry = [&](const V& bytes) TILEWRIGHT_INLINE {
      V fraction = bytes;
      const auto multiply = [&](int shift) TILEWRIGHT_INLINE {
        fraction = add_words(fraction & low_bytes, (fraction & low_bytes).shifted(shift));
      };
      multiply(3);
      if (number >= 2) multiply(3);
      if (number == 4) multiply(1);
      return fraction;
    };
    const V fractions = fractions_.quad<V>(0, unit, column);
    const V digits = (carry(fractions).shifted(-8) & low_bytes) |
                     (carry(fractions.shifted(-8)) & arch::from_bits<V>(0xff00ff00));
    static constexpr u8 digit_of_pair[2][16]{{0, 0, 0, 1, 1, 1, 2, 2, 2},
                                             {0, 1, 2, 0, 1, 2, 0, 1, 2}};
    return number == 4 ? digits : look_up_bytes(digit_of_pair[number % 2], digits);
  }

 private:
  // Quad u of each of these belongs to unit u.
  Codes<8> fractions_;
  Codes<2> rest_[3];
};

}  // namespace tilewright::formats
