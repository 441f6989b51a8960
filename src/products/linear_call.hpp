#pragma once

#include "product_call.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops::detail {

/// Checks `linear`'s arguments, and gives `call` the form that a Gemm takes.
Status prepare_linear(ProductCall& call, const LinearWeights& w, const LinearOptions& options);

}  // namespace tilewright::ops::detail
