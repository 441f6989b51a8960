#pragma once

#include "../launching.hpp"

namespace tilewright::ops::detail {

/// Returns the view of the weights that the FFN, MoE and distributed compositions take.
inline WeightView view_of(const LinearWeights& weights) {
  const Weights* packed = weights.packed();
  if (packed == nullptr) return weights.plain();
  if (packed->quantized() != nullptr) return *packed->quantized();
  return packed->visit([](const auto& floats) { return WeightView(floats); });
}

}  // namespace tilewright::ops::detail
