#pragma once

#include <memory>

#include "tilewright/aicore/tile/multiply.hpp"
#include "tilewright/weights/formats/gguf.hpp"
#include "tilewright/weights/view.hpp"

namespace tilewright::aicore {

/// A layer's [N, K] weights as a chip holds them. A weight is (code - zero point) × scale.
struct Weights {
  /// [N, K] of floats, i8 or FP8. Or [N, K / 2] of u8, with two codes of 4 bits in each byte and
  /// the first in the low half: of FP4 if there are `exponents`, and otherwise of -8 to 7, plus 8.
  AnyArray codes;
  Index k = codes.columns();

  /// The format in GM of the K×N transpose of the codes, if that is not their own.
  std::optional<Format> format{};

  Index group = k;                        ///< The weights along K that share a scale.
  std::optional<AnyArray> scales{};       ///< [groups, N] of f32, as are the zero points.
  std::optional<AnyArray> zero_points{};  ///< They count from the middle code.
  std::optional<AnyArray> exponents{};    ///< For MX, the scales as the cube takes them, in u8.

  bool rounds_activations = false;  ///< Whether the format is usually run with int8 activations.
  std::shared_ptr<const void> storage{};

  Index n() const { return codes.rows(); }
  bool has_nibbles() const { return codes.dtype() == DType::u8; }
  bool has_small_floats() const { return exponents || detail::is_small_float(codes.dtype()); }

  /// Whether the cube can multiply them by activations of int8.
  bool takes_int8() const {
    return !exponents && (has_nibbles() || (codes.dtype() == DType::i8 && !zero_points));
  }
};

namespace detail {

/// Converts quantised weights from the CPU's panels.
class WeightsConverter {
  using Source = block::detail::QuantizedSource;

 public:
  WeightsConverter(const Source& source, Range rows) : source_(source), rows_(rows) {}

  Result<Weights> convert() {
    const std::string_view name = source_.decoder->name;
    const bool in_order = source_.order.empty() && source_.weights.depth.begin % mx_block == 0;
    if (source_.decoder->get_codes != nullptr &&
        (name.starts_with("int") || name.starts_with("fp8")))
      return from_groups(name);
    if (name == "q8_0" && in_order) return from_blocks<formats::detail::Q8_0>();
    if (name == "q4_0" && in_order) return from_blocks<formats::detail::Q4_0>();
    if (name == "mxfp4" && in_order) return from_blocks<formats::detail::Mxfp4>();
    return invalid_type("the weights are ", name,
                        "; on a chip they must be floats, int8, int4, FP8, MXFP8, or whole blocks "
                        "of q8_0, q4_0 or mxfp4");
  }

 private:
  struct Storage {
    std::vector<u8> codes;
    std::vector<f32> scales;
    std::vector<f32> zero_points;
    std::vector<u8> exponents;
  };

  void begin(DType dtype, Index group) {
    dtype_ = dtype;
    group_ = std::max<Index>(group, 1);
    groups_ = ceil_div(source_.k, group_);
    row_bytes_ = ceil_div(source_.k, values_in(dtype));
    own_->codes.resize(static_cast<std::size_t>(rows_.size * row_bytes_));
    own_->scales.resize(static_cast<std::size_t>(rows_.size * groups_));
  }

  void set_code(Index row, Index k, u8 code) {
    if (dtype_ != DType::u8) {
      nth(own_->codes, row * row_bytes_ + k) = code;
    } else {
      nth(own_->codes, row * row_bytes_ + k / 2) |= static_cast<u8>(code << k % 2 * 4);
    }
  }

  Result<Weights> from_groups(std::string_view name) {
    const tilewright::detail::GroupedReader reader(source_, {0, source_.k});
    const std::span<const i32> group_of = reader.group_of();
    begin(name == "int4"       ? DType::u8
          : name == "int8"     ? DType::i8
          : name == "fp8_e4m3" ? DType::f8_e4m3
                               : DType::f8_e5m2,
          std::ranges::count(group_of, 0));
    for (Index k = 0; k < source_.k; ++k) {
      if (nth(group_of, k) != k / group_)
        return invalid_value(
            "the weights' groups are reordered or uneven, which a chip cannot take");
    }
    const DType scale_type = source_.weights.scale_type;
    std::vector<u8> codes(group_of.size());
    std::vector<f32> scales(static_cast<std::size_t>(groups_));
    std::vector<u8> zero_points(scales.size());
    const AnyArray stored(scales.data(), scale_type, ArrayLayout(std::array{groups_}));
    if (source_.decoder->zero_points) own_->zero_points.resize(own_->scales.size());
    const u8 middle = dtype_ == DType::i8 ? 128 : 8;
    for (Index row = 0; row < rows_.size; ++row) {
      reader.read(rows_.begin + row,
                  {codes.data(), reinterpret_cast<std::byte*>(scales.data()), zero_points.data()});
      for (Index k = 0; k < source_.k; ++k)
        set_code(row, k, dtype_ == DType::i8 ? nth(codes, k) ^ middle : nth(codes, k));
      for (Index group = 0; group < groups_; ++group) {
        nth(own_->scales, group * rows_.size + row) = stored.first_at({{}, {0, 1}, {group, 1}});
        if (source_.decoder->zero_points)
          nth(own_->zero_points, group * rows_.size + row) = f32(nth(zero_points, group) - middle);
      }
    }
    const auto is_power_of_two = [](f32 scale) {
      return scale == std::exp2(std::logb(scale)) && scale > 0;
    };
    return finish(is_small_float(dtype_) && group_ == mx_block && source_.k % mx_block == 0 &&
                  std::ranges::all_of(own_->scales, is_power_of_two));
  }

  /// A block of GGUF has its scale and then its codes. Of 4 bits, a byte has two that are 16 apart.
  template <class Block>
  Weights from_blocks() {
    constexpr bool is_mx = std::same_as<Block, formats::detail::Mxfp4>;
    constexpr bool has_bytes = std::same_as<Block, formats::detail::Q8_0>;
    begin(has_bytes ? DType::i8 : DType::u8, mx_block);
    std::array<u8, Block::source_bytes> bytes;
    const u8* const codes = bytes.data() + (is_mx ? 1 : 2);
    for (Index row = 0; row < rows_.size; ++row) {
      const auto panel = source_.weights.slice({}, {rows_.begin + row, 1});
      const auto* const blocks =
          reinterpret_cast<const Block*>(panel.data) + panel.depth.begin / mx_block;
      for (Index group = 0; group < groups_; ++group) {
        bytes.fill(0);
        blocks[group].write((rows_.begin + row) % tile::panel_width, bytes.data());
        nth(own_->scales, group * rows_.size + row) =
            is_mx ? std::ldexp(1.0F, bytes[0] - 127)
                  : f32(tilewright::detail::read_unaligned<f16>(bytes.data()));
        for (Index i = 0; i < mx_block; ++i)
          set_code(row, group * mx_block + i,
                   has_bytes ? codes[i] : static_cast<u8>(codes[i % 16] >> i / 16 * 4 & 15));
      }
    }
    return finish(is_mx);
  }

  Weights finish(bool is_mx) {
    const Index n = rows_.size;
    Weights weights{{own_->codes.data(), dtype_, ArrayLayout(std::array{n, row_bytes_})},
                    source_.k};
    weights.group = group_;
    weights.scales = row_major(own_->scales.data(), groups_, n);
    if (!own_->zero_points.empty())
      weights.zero_points = row_major(own_->zero_points.data(), groups_, n);
    if (is_mx) {
      for (const f32 scale : own_->scales)
        own_->exponents.push_back(static_cast<u8>(std::ilogb(scale) + 127));
      weights.exponents = row_major(own_->exponents.data(), groups_, n);
    }
    weights.rounds_activations = source_.activations == ActivationFormat::int8;
    weights.storage = own_;
    return weights;
  }

  const Source& source_;
  Range rows_;
  std::shared_ptr<Storage> own_ = std::make_shared<Storage>();
  DType dtype_ = DType::i8;
  Index group_ = 1;
  Index groups_ = 0;
  Index row_bytes_ = 0;
};

inline Result<Weights> weights_of(const AnyArray& plain, Range rows) {
  return Weights{part_of(plain, 1, rows)};
}

inline Result<Weights> weights_of(const block::detail::QuantizedSource& source, Range rows) {
  return WeightsConverter(source, rows).convert();
}

template <class T>
Result<Weights> weights_of(const block::detail::PackedSource<T>& source, Range rows) {
  const Index k = source.panels.rows();
  const auto plain = std::make_shared<std::vector<T>>();
  for (Index row = rows.begin; row < rows.end(); ++row) {
    for (Index column = 0; column < k; ++column) plain->push_back(source.panels(column, row));
  }
  Weights weights{row_major(plain->data(), rows.size, k), k, Format::zN};
  weights.storage = plain;
  return weights;
}

}  // namespace detail

/// Converts a CPU's weights, as a host would before the launch. Plain weights are borrowed.
inline Result<Weights> weights_for_chip(const WeightView& view) {
  return visit_source(
      view, [](const auto& source, Range rows) { return detail::weights_of(source, rows); });
}

}  // namespace tilewright::aicore
