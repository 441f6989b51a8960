#pragma once

#include <optional>

#include "tilewright/tile/row.hpp"

namespace tilewright::tile::detail {

/// The mean of `function(x)` over a row.
template <class Target, class Function>
f32 mean_of(const InputRow& row, const Function& function) {
  using V = typename Target::Vector;
  alignas(cache_line_bytes) f32 buffer[row_piece];
  f32 total = 0;
  for_each_piece(row.size(), [&](Range piece) {
    Target::enter([&total, function, x = row.floats<Target>(piece, buffer)]() TILEWRIGHT_INLINE {
      V sums[2] = {V::splat(0), V::splat(0)};  // Two sums alternate to hide the addition's latency.
      for_each_in_row<V>(0, {0, x.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
        V term = function(lanes.read(x));
        if (lanes.count < V::lanes)
          term = if_less(lane_numbers<V>(), V::splat(static_cast<f32>(lanes.count)), term,
                         V::splat(0));
        const V sum = sums[0] + term;
        sums[0] = sums[1];
        sums[1] = sum;
      });
      total += sum_lanes(sums[0] + sums[1]);
    });
  });
  return total / static_cast<f32>(row.size());
}

/// Computes to = (given - mean) / √(variance + eps) × weight + bias. The mean is taken as 0 unless
/// `centres` is set. A `zero_centred` weight stands for 1 + weight. `to` may be `given`.
template <class Target>
void normalize(const InputRow& given, const OutputRow& to, bool centres, f32 eps,
               const std::optional<InputRow>& weight, const std::optional<InputRow>& bias,
               bool zero_centred = false) {
  // A short row is converted to f32 once, for all the passes.
  alignas(cache_line_bytes) f32 buffers[3][row_piece];
  const Index size = given.size();
  const InputRow from =
      size > row_piece
          ? given
          : InputRow(given.floats<Target>({0, size}, buffers[0]).data(), DType::f32, {size, 1});

  // A second pass corrects the first one's rounding error, which a small variance would magnify.
  f32 mean = 0;
  for (int pass = 0; centres && pass < 2; ++pass)
    mean += mean_of<Target>(from, [mean](const auto& x) TILEWRIGHT_INLINE { return x - mean; });
  const f32 variance = mean_of<Target>(
      from, [mean](const auto& x) TILEWRIGHT_INLINE { return (x - mean) * (x - mean); });
  f32 factor = 1 / std::sqrt(variance + eps);
  if (std::isinf(variance)) [[unlikely]] {
    // The squares overflowed, which would zero the whole row, so sum them again scaled down.
    static constexpr f32 shrink = 0x1p-80F;
    factor = shrink / std::sqrt(mean_of<Target>(from, [mean](const auto& x) TILEWRIGHT_INLINE {
               return ((x - mean) * shrink) * ((x - mean) * shrink);
             }));
  }

  for_each_piece(size, [&](Range piece) {
    const RowMajor<const f32> x = from.floats<Target>(piece, buffers[0]);
    const RowMajor<const f32> gains = weight ? weight->floats<Target>(piece, buffers[1]) : x;
    const RowMajor<const f32> offsets = bias ? bias->floats<Target>(piece, buffers[2]) : x;
    generate<Target>(row_major(buffers[0], 1, piece.size),
                     [=, scales = weight.has_value(), shifts = bias.has_value()](const auto& lanes)
                         TILEWRIGHT_INLINE {
                           auto y = (lanes.read(x) - mean) * factor;
                           if (scales)
                             y = y * (zero_centred ? lanes.read(gains) + 1 : lanes.read(gains));
                           return shifts ? y + lanes.read(offsets) : y;
                         });
    to.write<Target>(piece, buffers[0]);
  });
}

}  // namespace tilewright::tile::detail
