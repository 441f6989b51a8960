#include "sliced_gemm.hpp"

#include "shared_tiles.hpp"

template class tilewright::detail::SlicedGemm<void, tilewright::ops::detail::Parts>;

namespace tilewright::ops::detail {

WeightView view_of(const LinearWeights& weights) {
  const Weights* packed = weights.packed();
  if (packed == nullptr) return weights.plain();
  if (packed->quantized() != nullptr) return *packed->quantized();
  return packed->visit([](const auto& floats) { return WeightView(floats); });
}

}  // namespace tilewright::ops::detail
