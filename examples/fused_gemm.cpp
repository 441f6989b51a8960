// An operator that no library ships: mish(x × wᵀ + bias) + residual, fused, with bf16 weights.
//
//   g++ -std=c++20 -O2 -Iinclude examples/fused_gemm.cpp -o fused_gemm && ./fused_gemm

#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "tilewright/tilewright.hpp"

using Floats = std::vector<tw::f32>;

// The whole composition.
tw::Status mish_linear(tw::Matrix<const tw::f32> x, const tw::PackedWeights<tw::bf16>& w,
                       const Floats& bias, tw::Matrix<const tw::f32> residual,
                       tw::Matrix<tw::f32> out) {
  using Gemm = tw::Gemm<tw::f32, tw::bf16, tw::f32>  //
      ::with<tw::pipeline::Preload>                  //
      ::with<tw::schedule::StreamK<tw::Swizzle<3>>>;

  const auto mish = [](const auto& v) { return v * tw::tanh(tw::log1p(tw::exp(v))); };
  const auto epilogue = tw::map(tw::acc + tw::per_column(bias), mish) + tw::load(residual);
  return Gemm{}.run(x, w, out, epilogue);
}

// The rest tries it out.

template <class T>
std::vector<T> random_values(tw::Index count, float limit) {
  std::mt19937 generator(static_cast<unsigned>(count));
  std::uniform_real_distribution<float> uniform(-limit, limit);
  std::vector<T> values(static_cast<std::size_t>(count));
  for (T& value : values) value = T(uniform(generator));
  return values;
}

int main() {
  constexpr tw::Index m = 512;
  constexpr tw::Index n = 4096;
  constexpr tw::Index k = 1024;
  const Floats x = random_values<tw::f32>(m * k, 1);
  const Floats bias = random_values<tw::f32>(n, 1);
  const Floats residual = random_values<tw::f32>(m * n, 1);
  const std::vector<tw::bf16> w = random_values<tw::bf16>(n * k, 0.1F);
  Floats out(m * n);

  const auto packed = tw::pack(tw::row_major(w.data(), n, k));
  tw::Status status = packed.status();
  std::chrono::duration<double> fastest = std::chrono::hours(1);
  for (int call = 0; call < 20 && status.ok(); ++call) {
    const auto start = std::chrono::steady_clock::now();
    status = mish_linear(tw::row_major(x.data(), m, k), *packed, bias,
                         tw::row_major(residual.data(), m, n), tw::row_major(out.data(), m, n));
    fastest = std::min<decltype(fastest)>(fastest, std::chrono::steady_clock::now() - start);
  }
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.message().c_str());
    return 1;
  }

  bool right = true;
  for (std::size_t i = 0; i < out.size(); i += 1009) {
    double sum = bias[i % n];
    for (std::size_t j = 0; j < k; ++j) sum += double{x[i / n * k + j]} * float(w[i % n * k + j]);
    const double exact = sum * std::tanh(std::log1p(std::exp(sum))) + residual[i];
    right = right && std::abs(out[i] - exact) < 1e-4;
  }
  std::printf("%s; best of 20 calls: %.0f GFLOP/s\n", right ? "Right" : "WRONG",
              2e-9 * m * n * k / fastest.count());
  return right ? 0 : 1;
}
