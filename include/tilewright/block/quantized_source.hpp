#pragma once

#include <numeric>
#include <span>

#include "tilewright/core/array.hpp"
#include "tilewright/tile/quantized/decoder.hpp"

namespace tilewright {

/// In `Gemm<A, B, D>`, it stands for QuantizedWeights as B, and for QuantizedActivations as A.
struct Quantized {};

/// What floating-point activations become in a product with quantised weights.
enum class ActivationFormat : std::uint8_t {
  automatic,  ///< Whichever the weights' format is usually run with.
  floating,   ///< They stay as they are.
  int8,       ///< Each 32 values of a row get a scale, and codes from -127 to 127.
  int4,       ///< As `int8`, with codes from -7 to 7.
};

constexpr std::string_view name_of(ActivationFormat format) {
  return std::array{"auto", "float", "int8", "int4"}[static_cast<std::size_t>(format)];
}

namespace block::detail {

constexpr f32 largest_code(ActivationFormat format) {
  return format == ActivationFormat::int4 ? 7 : 127;
}

/// Quantised weights as a source of B's tiles. Their depth may be more than K, and in another
/// order.
struct QuantizedSource {
  using Value = const Quantized;

  tile::detail::Encoded weights;
  const tile::detail::Decoder* decoder = nullptr;
  Index k = 0;
  std::span<const i32> order;  ///< The column of A at each depth; see ActivationRows.
  Index run = 0;               ///< The longest run along K with constant scales.
  ActivationFormat activations = ActivationFormat::automatic;

  tile::detail::Encoded at(const Place& place) const {
    return weights.slice(place.rows, place.columns);
  }

  /// Returns the panels that hold `columns`, over their whole depth.
  std::span<const std::byte> memory(Range columns) const {
    const tile::detail::Encoded own = weights.slice({}, columns);
    return {own.data, static_cast<std::size_t>(own.panels() * own.panel_bytes)};
  }

  /// Whether float activations may have one scale for each super-block.
  bool scales_by_superblock() const {
    return decoder->has_superblocks && activations == ActivationFormat::automatic &&
           order.empty() &&
           std::gcd(weights.depth.begin, weights.depth.size) % formats::superblock_depth == 0;
  }
};

}  // namespace block::detail
}  // namespace tilewright
