#pragma once

// The products that the ready FFN, MoE and distributed operators share.

#include "planning.hpp"
#include "tilewright/device/sliced_gemm.hpp"

extern template class tilewright::detail::SlicedGemm<void, tilewright::ops::detail::Parts>;

namespace tilewright::ops::detail {

WeightView view_of(const LinearWeights& weights);

}  // namespace tilewright::ops::detail
