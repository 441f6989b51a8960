#pragma once

#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops::detail {

/// `linear` with `options.lora`, once x, w, out and the epilogue's shapes have been checked.
Status lora_linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                   const epilogue::Program& epilogue, const LinearOptions& options);

}  // namespace tilewright::ops::detail
