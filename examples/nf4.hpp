#pragma once

#include "tilewright/tilewright.hpp"

/// QLoRA's 4-bit format: 64 weights share a scale, and the levels are quantiles of a normal.
struct Nf4 {
  static constexpr std::string_view name = "nf4";
  static constexpr std::array<float, 16> levels{-1.0F,       -0.6961928F, -0.5250731F, -0.3949175F,
                                                -0.2844414F, -0.1847734F, -0.09105F,   0.0F,
                                                0.0795803F,  0.1609302F,  0.2461123F,  0.3379152F,
                                                0.4407098F,  0.562617F,   0.7229568F,  1.0F};

  tw::formats::PerColumn<float> scale;
  tw::formats::Codes<4, 64> codes;
  static constexpr std::tuple fields{&Nf4::scale};

  template <class V>
  TILEWRIGHT_INLINE tw::formats::Scale<V> scaling(tw::Index /*group*/, tw::Index column) const {
    return {tw::formats::load<V>(scale, column)};
  }
};

inline tw::Result<tw::QuantizedWeights> to_nf4(const tw::Matrix<const float>& w) {
  const auto fill = [&](Nf4& block, tw::Index column, tw::Index row, tw::Index k) {
    float& scale = block.scale[static_cast<std::size_t>(column)];
    for (tw::Index i = 0; i < 64; ++i) scale = std::max(scale, std::abs(w(row, k + i)));
    tw::u8 codes[64] = {};
    for (tw::Index i = 0; tw::u8 & code : codes) {
      const float twice = 2 * w(row, k + i++);
      while (code < 15 && twice > (Nf4::levels[code] + Nf4::levels[code + 1]) * scale) ++code;
    }
    block.codes.set(column, codes);
  };
  return tw::QuantizedWeights::pack<Nf4>(w.rows(), w.columns(), fill);
}
