#include "lambda_gemm.hpp"

#include "tilewright/tilewright.hpp"

namespace tilewright::bench {

Status lambda_gemm(const Array<const f32>& a, const Array<const f32>& b,
                   const Array<const f32>& bias, const Array<const f32>& residual,
                   const Array<f32>& out) {
  const auto own_gelu = [](const auto& x) { return 0.5F * x * (1 + tw::erf(x * 0.70710678F)); };
  return Gemm<f32, f32, f32>{}.run(a, b, out,
                                   map(acc + per_column(bias), own_gelu) + load(residual));
}

}  // namespace tilewright::bench
