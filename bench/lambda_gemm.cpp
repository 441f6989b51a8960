#include "lambda_gemm.hpp"

#include "tilewright/tilewright.hpp"

namespace tilewright::bench {

Status lambda_gemm(const Array<const f32>& a, const Array<const f32>& b,
                   const Array<const f32>& bias, const Array<const f32>& residual,
                   const Array<f32>& out, bool with_callback) {
  using Plain = Gemm<f32, f32, f32>;
  const auto own_gelu = [](const auto& x) { return 0.5F * x * (1 + tw::erf(x * 0.70710678F)); };
  const auto epilogue = map(acc + per_column(bias), own_gelu) + load(residual);
  if (!with_callback) return Plain{}.run(a, b, out, epilogue);

  std::atomic<Index> blocks{0};
  const pipeline::WithCallback counting([&](const Place& /*place*/) { ++blocks; });
  return Plain::with<decltype(counting)>({}, counting).run(a, b, out, epilogue);
}

}  // namespace tilewright::bench
