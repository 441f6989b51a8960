#pragma once

#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/tile/format.hpp"
#include "tilewright/tile/lookahead.hpp"

// Quantised weights in memory: panels of 16 columns, each one stream of a format's blocks along K.

namespace tilewright::tile::detail {

using formats::unit_depth;

/// Locates 16 weights along K, for a format with shared scales. The fields are byte offsets within
/// a panel, of the weights' block and of their group's scales. Any zero points follow the scales.
struct Site {
  static constexpr Index depth = 16;

  i32 block;
  i32 scales;
};

/// A K×N view of quantised weights. It begins at a panel, and its depth is in whole units.
struct Encoded {
  const std::byte* data = nullptr;  ///< The address of depth 0 in the first panel.
  Index panel_bytes = 0;
  Index block_depth = unit_depth;
  Index block_bytes = 0;
  const Site* sites = nullptr;
  DType scale_type = DType::f32;  ///< The type of the scales that `sites` locate.
  Range depth;
  Index width = 0;
  arch::WeightStreams streams{};

  Index rows() const { return depth.size; }
  Index columns() const { return width; }
  Index panels() const { return ceil_div(width, panel_width); }

  Encoded slice(Range rows, Range columns) const {
    Encoded part = *this;
    part.data += columns.begin / panel_width * panel_bytes;
    part.depth = {depth.begin + rows.begin, rows.size};
    part.width = columns.size;
    return part;
  }

  /// Returns the byte offset, within a panel, of the block that holds depth k.
  Index block_offset(Index k) const {
    return sites != nullptr ? sites[k / Site::depth].block : k / block_depth * block_bytes;
  }

  /// Returns the cache lines to prefetch. The depth need not be whole units, but must not be 0.
  Lines lines() const {
    const Index begin = block_offset(depth.begin);
    const Index end = block_offset(depth.end() - 1) + block_bytes;
    return Lines::of(
        Matrix<const std::byte>(row_major(data + begin, panels(), end - begin, panel_bytes)));
  }
};

template <class F>
concept HasFloatCodes = decltype(F::codes)::factor > 0;

// These test for static members, because a format may have data members with the same names.

template <class F>
concept HasLevels = std::is_pointer_v<decltype(&F::levels)>;

template <class F>
concept HasFloatLevels =
    HasLevels<F> && std::same_as<typename decltype(F::levels)::value_type, f32>;

template <class F>
concept HasZero = std::is_pointer_v<decltype(&F::zero)>;

template <class F>
concept HasGroup = std::is_pointer_v<decltype(&F::group)>;

template <class F>
concept HasPackedScales = requires(const F& block) {
  block.template group_scale<arch::PortableVector>(0, 0);
};

template <class F>
concept HasPackedOffsets = requires(const F& block) {
  block.template group_offset<arch::PortableVector>(0, 0);
};

template <class F>
concept HasOffsets = HasPackedOffsets<F> || requires {
  &F::offsets;
};

template <class F>
concept HasCompressedCodes = decltype(F::codes)::compressed;

template <class F>
concept SharesZeroPoints = formats::detail::SharesScales<F> && F::zero_points;

/// Properties derived from a format's members.
template <formats::Format F>
struct Traits {
  using Codes = decltype(F::codes);

  static constexpr bool has_levels = HasLevels<F>;
  static constexpr bool has_float_codes = HasFloatCodes<F>;
  static constexpr bool multiplies_bytes = !has_float_codes && !HasFloatLevels<F>;
  static constexpr bool has_superblocks = formats::detail::HasSuperblocks<F>;
  static constexpr bool has_integer_offsets = has_superblocks && HasOffsets<F>;

  static constexpr Index group = [] {
    if constexpr (HasGroup<F>) return F::group;
    return unit_depth;
  }();

  static constexpr int zero = [] {
    if constexpr (HasZero<F>) return F::zero;
    return 0;
  }();

  /// The lowest and highest levels. An atom multiplies level - lowest, from 0 to `largest`.
  static constexpr std::pair<int, int> range = [] {
    if constexpr (has_levels && multiplies_bytes) {
      const auto [low, high] = std::minmax_element(F::levels.begin(), F::levels.end());
      return std::pair<int, int>(*low, *high);
    }
    return std::pair(0, (1 << Codes::bits) - 1);
  }();
  static constexpr int largest = range.second - range.first;

  /// Adding this to level - lowest gives level - zero.
  static constexpr int byte_offset = range.first - zero;

  static constexpr std::size_t field_bytes = std::apply(
      [](auto... field) { return (sizeof(std::declval<F>().*field) + ... + 0); }, F::fields);

  static_assert(field_bytes + sizeof(Codes) == sizeof(F),
                "A format's `fields` must name each data member but `codes`, and each must be a "
                "PerColumn or an array of them.");
  static_assert(group == 16 || group == unit_depth, "A format's group is 16 or 32.");
  static_assert(!has_integer_offsets || (byte_offset == 0 && largest < 128),
                "Super-blocks with offsets need levels from 0 to at most 127, and no zero.");
  static_assert(!has_levels || Codes::bits <= 4, "Levels are for codes of up to 4 bits.");
};

// A weight is `after_sum(scaling, before_sum(scaling, level))`. `after_sum` is linear, so it can be
// applied once to a whole sum.

template <class Scaling, arch::Vector V>
TILEWRIGHT_INLINE inline V before_sum(const Scaling& scaling, const V& level) {
  if constexpr (requires { scaling.zero; }) return level - scaling.zero;
  if constexpr (requires { scaling.offset; })
    return multiply_add(level, scaling.scale, scaling.offset);
  return level;
}

template <class Scaling, arch::Vector V>
TILEWRIGHT_INLINE inline V after_sum(const Scaling& scaling, const V& sum) {
  if constexpr (requires { scaling.offset; }) return sum;
  return sum * scaling.scale;
}

/// Returns the weight for which level - zero equals Level.
template <int Level, class Scaling>
TILEWRIGHT_INLINE inline auto weight_at(const Scaling& scaling) {
  if constexpr (Level == 0 && requires { scaling.offset; }) {
    return scaling.offset;
  } else {
    return after_sum(scaling, before_sum(scaling, decltype(scaling.scale)::splat(Level)));
  }
}

/// One row of a panel, as f32 vectors.
template <arch::Vector V>
using Line = std::array<V, panel_width / V::lanes>;

/// Decodes one unit: 32 weights along K for each column of one panel.
template <class F, arch::Vector V>
class Unit {
  using Is = Traits<F>;
  using Codes = typename Is::Codes;

 public:
  /// `k` is relative to the start of the view.
  Unit(const Encoded& weights, Index panel, Index k)
      : panel_(weights.data + panel * weights.panel_bytes), scale_type_(weights.scale_type) {
    const auto position = static_cast<std::size_t>(weights.depth.begin + k);
    if constexpr (formats::detail::SharesScales<F>) {
      sites_ = weights.sites + position / Site::depth;
      block_ = reinterpret_cast<const F*>(panel_ + sites_->block);
    } else {
      block_ = reinterpret_cast<const F*>(panel_) + position / Codes::depth;
      number_ = static_cast<Index>(position % Codes::depth / unit_depth);
    }
  }

  /// The share of a block's bytes that belongs to one unit.
  static constexpr Index share = bytes_of<F> * unit_depth / Codes::depth;

  /// Prefetches one unit's worth of bytes, `distance` bytes ahead.
  void prefetch(Index distance) const {
    constexpr Index bytes = share + (formats::detail::SharesScales<F> ? cache_line_bytes : 0);
    const char* const first = reinterpret_cast<const char*>(block_) + number_ * share + distance;
    TILEWRIGHT_UNROLL
    for (Index offset = 0; offset < bytes; offset += cache_line_bytes)
      __builtin_prefetch(first + offset);
  }

  /// Returns the scaling of the unit's group 0 or 1, for the vector at `column`.
  TILEWRIGHT_INLINE auto scaling(Index group, Index column) const {
    if constexpr (formats::detail::SharesScales<F>) {
      const std::byte* const scales = panel_ + sites_[group].scales;
      const V scale =
          scale_type_ == DType::f32   ? V::load(reinterpret_cast<const f32*>(scales) + column)
          : scale_type_ == DType::f16 ? V::load(reinterpret_cast<const f16*>(scales) + column)
                                      : V::load(reinterpret_cast<const bf16*>(scales) + column);
      if constexpr (F::zero_points) {
        const auto* zeros =
            reinterpret_cast<const u8*>(scales) + panel_width * element_bytes(scale_type_);
        return formats::ScaleAndZero<V>{scale, arch::load<V>(zeros + column)};
      } else {
        return formats::Scale<V>{scale};
      }
    } else if constexpr (Is::has_superblocks) {
      auto own = block_scaling(column);
      own.scale = own.scale * words_to_floats(integer_scale(group, column));
      if constexpr (Is::has_integer_offsets)
        own.offset = own.offset * integer_offset(in_block(group), column);
      return own;
    } else {
      return block_->template scaling<V>(in_block(group), column);
    }
  }

  // The next four functions are for super-blocks, where a weight is (level - zero) × integer_scale
  // × the block's scale + integer_offset × the block's offset.

  bool ends_block() const { return (number_ + 1) * unit_depth == Codes::depth; }

  TILEWRIGHT_INLINE auto block_scaling(Index column) const {
    return block_->template block_scaling<V>(column);
  }

  /// Returns the scale of the unit's group 0 or 1, as i32.
  TILEWRIGHT_INLINE V integer_scale(Index group, Index column) const {
    if constexpr (HasPackedScales<F>) {
      return block_->template group_scale<V>(in_block(group), column);
    } else {
      return V::widen(block_->scales[in_block(group)].data() + column);
    }
  }

  /// Returns the offset of any group of the unit's block, as f32.
  TILEWRIGHT_INLINE V integer_offset(Index group_of_block, Index column) const {
    if constexpr (HasPackedOffsets<F>) {
      return words_to_floats(block_->template group_offset<V>(group_of_block, column));
    } else if constexpr (Is::has_integer_offsets) {
      return formats::load<V>(block_->offsets[group_of_block], column);
    } else {
      return V::splat(0);
    }
  }

  /// Returns level - lowest for the four weights of quad `number`, as the bytes of each lane.
  TILEWRIGHT_INLINE V quad(Index number, Index column) const {
    const V codes = block_->codes.template quad<V>(number_, number, column);
    if constexpr (Is::has_levels) {
      static constexpr auto table = levels_as<u8>(Is::range.first);
      return look_up_bytes(table.data(), codes);
    } else {
      return codes;
    }
  }

  /// Returns the codes that `terms` needs for the unit's group 0 or 1, expanding compressed ones.
  TILEWRIGHT_INLINE decltype(auto) codes_of([[maybe_unused]] Index group) const {
    if constexpr (HasCompressedCodes<F>) {
      const Index first = Is::group == unit_depth ? 0 : group * (Is::group / 4);
      formats::Codes<8> codes;
#pragma GCC unroll 1
      for (Index column = 0; column < panel_width; column += V::lanes) {
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < Is::group / 4; ++i)
          codes.set_quad(first + i, column,
                         block_->codes.template quad<V>(number_, first + i, column));
      }
      return codes;
    } else {
      return (block_->codes);
    }
  }

  /// Sets `line` to `before_sum` of level - zero at depth 8 × `eight` + `rest`. The caller must
  /// still apply `with_factor`.
  template <class Scalings>
  TILEWRIGHT_INLINE void terms(const auto& codes, Index eight, Index rest, const Scalings& scalings,
                               Line<V>& line) const {
    [[maybe_unused]] formats::PerColumn<f16> halves;
    if constexpr (Is::has_float_codes) codes.line(eight, rest, halves);
    TILEWRIGHT_UNROLL
    for (std::size_t v = 0; v < line.size(); ++v) {
      const auto column = static_cast<Index>(v) * V::lanes;
      if constexpr (Is::has_float_codes) {
        line[v] = formats::load<V>(halves, column);
      } else if constexpr (Is::has_levels) {
        static constexpr auto table = levels_as<f32>(Is::zero);
        const V code = codes.template single<V>(in_codes(), eight, rest, column, 0);
        line[v] = before_sum(scalings[v], look_up_floats(table.data(), code));
      } else {
        line[v] = integer_term(codes, eight, rest, column, scalings[v]);
      }
    }
  }

  TILEWRIGHT_INLINE static V with_factor(const V& x) {
    if constexpr (Is::has_float_codes) return x * Codes::factor;
    return x;
  }

 private:
  Index in_block(Index group) const { return number_ * (unit_depth / Is::group) + group; }

  /// Returns which unit of `codes_of` this is.
  Index in_codes() const { return HasCompressedCodes<F> ? 0 : number_; }

  template <class T>
  static constexpr std::array<T, 16> levels_as(int zero) {
    std::array<T, 16> table{};
    for (std::size_t i = 0; i < F::levels.size(); ++i)
      table[i] = static_cast<T>(static_cast<f32>(F::levels[i]) - static_cast<f32>(zero));
    return table;
  }

  /// Converts a code to f32 by ORing it into the mantissa of a power of two, which adds the two.
  /// One exact subtraction then removes that power and the format's zero or integer zero point.
  template <class Scaling>
  TILEWRIGHT_INLINE V integer_term(const auto& codes, Index eight, Index rest, Index column,
                                   const Scaling& scaling) const {
    const int place = codes.place_of(rest);
    const auto power = static_cast<f32>(1 << (23 - place));
    const V raised =
        codes.template single<V>(in_codes(), eight, rest, column, place) | V::splat(power);
    if constexpr (SharesZeroPoints<F>) {
      return raised - (scaling.zero + power);
    } else {
      return before_sum(scaling, raised - (power + Is::zero));
    }
  }

  const std::byte* panel_;
  DType scale_type_;
  const F* block_;
  Index number_ = 0;
  const Site* sites_ = nullptr;
};

}  // namespace tilewright::tile::detail
