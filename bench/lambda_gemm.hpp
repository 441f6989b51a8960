#pragma once

#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::bench {

/// gelu(a × b + bias) + residual, composed as a user would, with a lambda. The callback counts
/// blocks.
Status lambda_gemm(const Array<const f32>& a, const Array<const f32>& b,
                   const Array<const f32>& bias, const Array<const f32>& residual,
                   const Array<f32>& out, bool with_callback);

}  // namespace tilewright::bench
