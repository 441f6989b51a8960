#pragma once

#include "../planning/planning.hpp"
#include "../recording.hpp"
#include "tilewright/device/launch.hpp"

namespace tilewright::ops::detail {

/// Returns the view of the weights that the FFN, MoE and distributed compositions take.
inline WeightView view_of(const LinearWeights& weights) {
  const Weights* packed = weights.packed();
  if (packed == nullptr) return weights.plain();
  if (packed->quantized() != nullptr) return *packed->quantized();
  return packed->visit([](const auto& floats) { return WeightView(floats); });
}

/// Launches a tile program, or records it. `arrays()` gives its GraphArrays.
Status launch_or_record(const auto& arrays, const auto& schedule, const Tiling& tiling,
                        const auto& body, const LaunchOptions& options) {
  if (recording == nullptr) return launch<Parts>(schedule, tiling, body, options);
  return tilewright::detail::record_launch<Parts>(*recording, arrays(), schedule, tiling, body,
                                                  options);
}

}  // namespace tilewright::ops::detail
