// One composition on this CPU, and on the models of two Ascend chips. Only the tag changes.
//
//   g++ -std=c++20 -O2 -Iinclude examples/three_targets.cpp -o three_targets && ./three_targets

#include <cstdio>
#include <vector>

#include "tilewright/aicore.hpp"

constexpr tw::Index m = 512;
constexpr tw::Index n = 2048;
constexpr tw::Index k = 1280;

template <class Target>
bool run_on(const char* name) {
  using Gemm = typename tw::Gemm<tw::f16, tw::f16, tw::f32>  //
      ::with<tw::pipeline::Preload>                          //
      ::with<tw::schedule::StreamK<tw::Swizzle<3>>>          //
      ::with<Target>;

  std::vector<tw::f16> a;
  std::vector<tw::f16> b;
  for (tw::Index i = 0; i < m * k; ++i) a.emplace_back(static_cast<float>(i % 7 - 3) / 8);
  for (tw::Index i = 0; i < k * n; ++i) b.emplace_back(static_cast<float>(i % 11 - 5) / 8);
  const std::vector<tw::f32> bias(n, 0.5F);
  std::vector<tw::f32> out(m * n);

  tw::aicore::Report report;
  const tw::aicore::Options on_chip{.report = &report};
  const tw::Status status =
      Gemm({.on_chip = &on_chip})
          .run(tw::row_major(a.data(), m, k), tw::row_major(b.data(), k, n),
               tw::row_major(out.data(), m, n), tw::silu(tw::acc + tw::per_column(bias)));
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.message().c_str());
    return false;
  }

  double sum = 0;
  for (const float value : out) sum += value;
  std::printf("%-10s  mean %.4f", name, sum / (m * n));
  if (report.cores > 0)
    std::printf("  modelled: %.1f µs, %s-bound", report.microseconds, report.bound().data());
  std::printf("\n");
  return true;
}

int main() {
  const bool ok = run_on<tw::AllTargets>("this CPU") && run_on<tw::arch::AtlasA2>("Atlas A2") &&
                  run_on<tw::arch::Ascend950>("Ascend 950");
  return ok ? 0 : 1;
}
