// The program of docs/tutorial.md. A test keeps the page's code and output the same as this one's.

#include <cstdio>
#include <vector>

#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/matmul.hpp"
#include "tilewright/tilewright.hpp"

using tw::f32;

constexpr tw::Index m = 64;   // Tokens.
constexpr tw::Index n = 128;  // Outputs.
constexpr tw::Index k = 512;  // Inputs.

struct Layer {
  std::vector<f32> x = std::vector<f32>(m * k, 0.125F);
  std::vector<tw::bf16> weight = std::vector<tw::bf16>(n * k, tw::bf16(0.0625F));
  std::vector<f32> bias = std::vector<f32>(n, -1);
  std::vector<f32> out = std::vector<f32>(m * n);
};

tw::Status ready_operator(Layer& layer) {
  const auto x = tw::array(layer.x.data(), {m, k});
  const auto out = tw::array(layer.out.data(), {m, n});

  const auto packed = tw::ops::quantize(tw::array(layer.weight.data(), {n, k}), "q4_0");
  TILEWRIGHT_TRY(packed.status());
  TILEWRIGHT_TRY(tw::ops::linear(
      x, *packed, out,
      {.bias = tw::array(layer.bias.data(), {n}), .activation = tw::ops::Activation::relu}));
  std::printf("ready operator: %.2f\n", layer.out[0]);

  const tw::Status refused = tw::ops::linear(x.transposed(), *packed, out);
  std::printf("%s\n", refused.message().c_str());
  return {};
}

using Gemm = tw::Gemm<f32, tw::bf16, f32>;

tw::Status first_composition(Layer& layer) {
  const auto x = tw::row_major(layer.x.data(), m, k);
  const auto weight = tw::row_major(layer.weight.data(), n, k);
  const auto out = tw::row_major(layer.out.data(), m, n);

  TILEWRIGHT_TRY(Gemm{}.run(x, weight.transposed(), out));
  std::printf("product: %.2f\n", out(0, 0));
  return {};
}

tw::Status own_epilogue(Layer& layer) {
  const auto x = tw::row_major(layer.x.data(), m, k);
  const auto out = tw::row_major(layer.out.data(), m, n);
  const auto packed = tw::pack(tw::row_major(layer.weight.data(), n, k));
  TILEWRIGHT_TRY(packed.status());

  const auto squared_relu = [](const auto& v) { return tw::relu(v) * v; };
  const auto epilogue = tw::map(tw::acc + tw::per_column(layer.bias), squared_relu) + tw::load(out);
  TILEWRIGHT_TRY(Gemm{}.run(x, *packed, out, epilogue));
  std::printf("with an epilogue: %.2f\n", out(0, 0));
  return {};
}

tw::Status own_parts(Layer& layer) {
  const auto x = tw::row_major(layer.x.data(), m, k);
  const auto b = tw::row_major(layer.weight.data(), n, k).transposed();
  const auto out = tw::row_major(layer.out.data(), m, n);

  using Chosen = Gemm::with<tw::pipeline::Preload>::with<tw::schedule::StreamK<tw::Swizzle<3>>>;
  const Chosen gemm({.choice = {.block = tw::GemmShape{32, 64, 64}, .workers = 3}});
  const tw::Result<tw::GemmPlan> plan = gemm.plan(x, b, out);
  TILEWRIGHT_TRY(plan.status());
  TILEWRIGHT_TRY(gemm.execute(*plan, x, b, out));

  const tw::schedule::Grid& grid = plan->grid();
  std::printf("%s: %ld x %ld blocks of %ld steps on %ld workers: %.2f\n",
              std::string(plan->schedule()).c_str(), grid.rows, grid.columns, grid.k_steps,
              grid.workers, out(0, 0));
  return {};
}

int main() {
  Layer layer;
  for (const auto step : {ready_operator, first_composition, own_epilogue, own_parts}) {
    if (const tw::Status status = step(layer); !status.ok()) {
      std::fprintf(stderr, "%s\n", status.message().c_str());
      return 1;
    }
  }
}
