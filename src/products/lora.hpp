#pragma once

#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops::detail {

Status check_lora_shapes(const Lora& lora, const AnyArray& x, const AnyArray& out);

/// Runs `linear` with `options.lora`. The caller has checked x, w, out and the epilogue's shapes.
Status lora_linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                   const epilogue::Program& epilogue, const LinearOptions& options);

}  // namespace tilewright::ops::detail
