#pragma once

#include <tuple>

#include "tilewright/arch/portable/vector.hpp"
#include "tilewright/tile/panels.hpp"

// The building blocks of a weight format. docs/new_format.md is a tutorial.
//
// A weight is (level - zero) × scale + offset. Its level is its code, or a table's entry for that
// code. A format is a struct that holds one block of weights for 16 columns, with
// - `name`, and `codes`, a Codes member;
// - PerColumn members, or arrays of them, and `fields`, a tuple of the pointers to them;
// - `scaling<V>(group, column)`, which returns one of the Scale structs for a vector of columns;
// - optionally `levels`, a std::array of 16 i8 or f32;
// - optionally `zero`, a constant that is subtracted from each level;
// - optionally `group` = 16, if `scaling` changes more often than every 32 weights.
//
// A format of super-blocks has 256 weights in a block, and each group's scale is an integer times
// the block's. In place of `scaling`, it has
// - `block_scaling<V>(column)`, which returns a Scale or a ScaleAndOffset;
// - `scales`, an array with a PerColumn of i8 or u8 for each group, and `offsets` likewise if the
//   block has an offset. To store these integers in fewer bits, it has `group_scale<V>(group,
//   column)` and `group_offset<V>(group, column)` instead, which return them as i32 lanes.
//
// tile/compressed_codes.hpp has types for `codes` that take fewer bits than a Codes.
//
// A format can also be multiplied by quantised activations, unless its levels are f32.

namespace tilewright::tile::detail {
template <class F, arch::Vector V>
class Unit;
}

namespace tilewright::formats {

/// Formats are decoded in units of this many weights along K.
inline constexpr Index unit_depth = 32;

inline constexpr Index superblock_depth = 256;

template <class T>
using PerColumn = std::array<T, tile::panel_width>;

/// Loads one vector of `field`, starting at `column`, as f32.
template <arch::Vector V, Number T>
TILEWRIGHT_INLINE inline V load(const PerColumn<T>& field, Index column) {
  return arch::load<V>(field.data() + column);
}

template <arch::Vector V>
struct Scale {
  V scale;
};

template <arch::Vector V>
struct ScaleAndZero {
  V scale;
  V zero;
};

template <arch::Vector V>
struct ScaleAndOffset {
  V scale;
  V offset;
};

/// Holds Depth codes per column, arranged so that a shift and a mask give an atom's operand.
template <int Bits, Index Depth = unit_depth>
class Codes {
  static_assert(Bits >= 1 && Bits <= 8 && Bits != 7, "A code has from 1 to 6 bits, or 8.");
  static_assert(Depth > 0 && Depth % unit_depth == 0, "A block's depth must be a multiple of 32.");

 public:
  static constexpr int bits = Bits;
  static constexpr Index depth = Depth;

  /// Sets a column's codes from Depth bytes, using the low Bits bits of each.
  void set(Index column, const u8* codes) {
    for (auto& unit : lines_) {
      std::array<std::uint32_t, Bits> words{};
      for_each_part([&](Index quad, const Part& part) {
        const auto four = tilewright::detail::read_unaligned<std::uint32_t>(codes + 4 * quad);
        words[part.line] |= (four >> part.low & part.mask) << part.shift;
      });
      for (std::size_t line = 0; line < Bits; ++line)
        tilewright::detail::write_unaligned(unit[line] + 4 * column, words[line]);
      codes += unit_depth;
    }
  }

  void get(Index column, u8* codes) const {
    for (const auto& unit : lines_) {
      std::array<std::uint32_t, unit_depth / 4> quads{};
      for_each_part([&](Index quad, const Part& part) {
        const auto word =
            tilewright::detail::read_unaligned<std::uint32_t>(unit[part.line] + 4 * column);
        quads[static_cast<std::size_t>(quad)] |= (word >> part.shift & part.mask) << part.low;
      });
      tilewright::detail::write_unaligned(codes, quads);
      codes += unit_depth;
    }
  }

  /// Sets a column's codes to those of a column of `from`.
  void copy(Index column, const Codes& from, Index from_column) {
    for (Index unit = 0; unit < Depth / unit_depth; ++unit) {
      for (Index line = 0; line < Bits; ++line)
        std::memcpy(lines_[unit][line] + 4 * column, from.lines_[unit][line] + 4 * from_column, 4);
    }
  }

  /// Returns a unit's four codes from 4 × `number` on, as the bytes of each lane.
  template <arch::Vector V>
  TILEWRIGHT_INLINE V quad(Index unit, Index number, Index column) const {
    return extract<V>(unit, number / 2, number % 2, column, 0, 0xffffffff, 0);
  }

  /// Sets a quad of the first unit, for a vector of columns.
  template <arch::Vector V>
  TILEWRIGHT_INLINE void set_quad(Index number, Index column, const V& codes) {
    static_assert(Bits == 8, "Smaller codes share their bytes with other quads.");
    arch::store_bits(codes, lines_[0][number] + 4 * column);
  }

 private:
  template <class F, arch::Vector V>
  friend class tile::detail::Unit;

  /// Returns a unit's code 8 × `eight` + `rest` in each lane, shifted left by `place`. `place` is
  /// either 0 or `place_of(rest)`, which takes fewer operations.
  template <arch::Vector V>
  TILEWRIGHT_INLINE V single(Index unit, Index eight, Index rest, Index column, int place) const {
    return extract<V>(unit, eight, rest / 4, column, static_cast<int>(rest % 4 * 8), 0xff, place);
  }

  /// Returns the code's stored bit position within its 16-bit half of a lane (4 and 8 bits only).
  static constexpr int place_of(Index rest) {
    return Bits == 4 || Bits == 8 ? static_cast<int>(rest % 2 * 8 + rest / 4 * Bits % 8) : 0;
  }

  /// A code is split into low and high parts of power-of-two widths. Each bit takes one line.
  static constexpr int low_bits = static_cast<int>(std::bit_floor(unsigned{Bits}));
  static constexpr int high_bits = Bits - low_bits;

  /// The location of the low or high bits of a quad's four codes.
  struct Part {
    std::size_t line;
    int shift;
    int low;  // The position of the part's lowest bit within the code.
    std::uint32_t mask;
  };

  template <int Width, int Low>
  static constexpr Part part_of(Index pair, Index odd) {
    const auto first = static_cast<std::size_t>(pair) * 2 * Width;
    const auto second = static_cast<std::size_t>(odd) * Width;
    return {Low + first / 8 + second / 8, static_cast<int>(first % 8 + second % 8), Low,
            ((1U << Width) - 1) * 0x01010101};
  }

  /// Visits the parts of quad 2 × `pair` + `odd`, the lowest bits first. The two are separate
  /// arguments so that, for 4-bit codes, a loop over pairs has constant shifts.
  ///
  /// Of four quads of 6 bits, three each have a line and take one mask. The last has the top two
  /// bits of those lines. That takes 11 operations, where parts of 4 and 2 bits would take 18.
  template <class Function>
  TILEWRIGHT_INLINE static void for_each_part(Index pair, Index odd, const Function& function) {
    if constexpr (Bits == 6) {
      const auto first = static_cast<std::size_t>(pair) / 2 * 3;
      const auto number = static_cast<std::size_t>(pair % 2 * 2 + odd);
      if (number < 3) return function(Part{first + number, 0, 0, 0x3f3f3f3f});
      TILEWRIGHT_UNROLL
      for (int i = 0; i < 3; ++i)
        function(Part{first + static_cast<std::size_t>(i), 6, 2 * i, 0x03030303});
    } else {
      function(part_of<low_bits, 0>(pair, odd));
      if constexpr (high_bits > 0) function(part_of<high_bits, low_bits>(pair, odd));
    }
  }

  template <class Function>
  static void for_each_part(const Function& function) {
    TILEWRIGHT_UNROLL
    for (Index quad = 0; quad < unit_depth / 4; ++quad)
      for_each_part(quad / 2, quad % 2, [&](const Part& part) { function(quad, part); });
  }

  template <arch::Vector V>
  TILEWRIGHT_INLINE V extract(Index unit, Index pair, Index odd, Index column, int skipped,
                              std::uint32_t kept, int place) const {
    V code = V::splat(0);
    for_each_part(pair, odd, [&](const Part& part) TILEWRIGHT_INLINE {
      const V word = arch::load_bits<V>(lines_[unit][part.line] + 4 * column);
      const std::uint32_t mask = ((part.mask << part.low) & kept) << place;
      const V moved = word.shifted(place + part.low - part.shift - skipped);
      const V bits = mask == 0xffffffff ? moved : moved & arch::from_bits<V>(mask);
      code = part.low == 0 ? bits : code | bits;
    });
    return code;
  }

  u8 lines_[Depth / unit_depth][Bits][4 * tile::panel_width];
};

namespace detail {

/// The base of a format whose scales are outside its blocks, in groups of any size.
template <bool ZeroPoints>
struct SharedScales {
  static constexpr bool zero_points = ZeroPoints;
  static constexpr std::tuple<> fields{};
};

template <class F>
concept HasScaling = requires(const F& block) {
  block.template scaling<arch::PortableVector>(0, 0);
};

template <class F>
concept HasSuperblocks = decltype(F::codes)::depth == superblock_depth&& requires(const F& block) {
  block.template block_scaling<arch::PortableVector>(0);
};

template <class F>
concept SharesScales = std::is_base_of_v<SharedScales<F::zero_points>, F>;

}  // namespace detail

template <class F>
concept Format = std::is_trivially_copyable_v<F> && requires {
  { F::name } -> std::convertible_to<std::string_view>;
  decltype(F::codes)::depth;
  F::fields;
} &&(detail::SharesScales<F> || detail::HasScaling<F> || detail::HasSuperblocks<F>);

}  // namespace tilewright::formats
