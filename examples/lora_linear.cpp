// A linear layer on 4-bit weights plus a low-rank update, in one launch:
// out = x × wᵀ + scale × (x × aᵀ) × bᵀ. It links tilewright::ops, for `quantize`.
//
//   ./lora_linear [TOKENS [OUTPUTS [INPUTS [RANK]]]]

#include "checking.hpp"
#include "tilewright/device/launch.hpp"
#include "tilewright/ops/formats.hpp"

struct Adapter {
  tw::Array<const float> a;  // [rank, inputs]
  tw::Array<const float> b;  // [outputs, rank]
  float scale;
};

tw::Status lora_linear(const tw::Array<const float>& x, const tw::QuantizedWeights& w,
                       const Adapter& adapter, const tw::Array<float>& out) {
  // Each block computes x × aᵀ for itself, so the blocks are as wide as the workers allow.
  const tw::Tiling tiling{.rows = {.size = x.rows(), .block = 528, .least = 64},
                          .columns = {.size = w.n(), .least = 64}};
  return tw::launch(tiling, [&](auto& worker, const tw::Item& item) {
    const tw::Staged tokens = worker.stage(tw::view(x).rows(item.rows));
    const tw::Tile narrow = worker.matmul(tokens, tw::transposed(tw::view(adapter.a)));
    worker.assign(narrow, narrow * adapter.scale);
    for (const tw::Range outputs : worker.steps(item.columns, 1024)) {
      const tw::Tile sums = worker.matmul(tokens, tw::transposed(w).columns(outputs));
      worker.matmul_add(sums, narrow, tw::transposed(tw::view(adapter.b).rows(outputs)));
      worker.store(tw::view(out).rows(item.rows).columns(outputs), sums);
    }
  });
}

int main(int count, char** words) {
  const tw::Index m = size_argument(count, words, 1, 100);
  const tw::Index n = size_argument(count, words, 2, 2500);
  const tw::Index k = size_argument(count, words, 3, 256);
  const tw::Index rank = size_argument(count, words, 4, 16);
  Matrices x(1, m, k);
  Matrices w(1, n, k, -0.01F, 0.01F);
  Matrices a(1, rank, k, -0.01F, 0.01F);
  Matrices b(1, n, rank, -0.01F, 0.01F);
  Matrices out(1, m, n);
  // The product with w rounds x to int8 in runs of 32. Whole numbers up to 127 lose nothing by it.
  for (tw::Index row = 0; row < m; ++row) {
    for (tw::Index i = 0; i < k; ++i)
      x(0, row, i) = i % 32 == 0 ? 127 : float((row + i * i) % 255 - 127);
  }
  const auto quantized = tw::ops::quantize(w.array(), "q4_0");
  exit_on_error(quantized.status());
  const tw::QuantizedWeights& weights = *quantized->quantized();
  const Adapter adapter{a.array(), b.array(), 2};
  const double seconds =
      best_seconds([&] { return lora_linear(x.array(), weights, adapter, out.array()); });

  exit_on_error(weights.read({0, n}, tw::row_major(&w(0, 0, 0), n, k)));  // As they were rounded.
  Comparison comparison(1e-4);
  for (tw::Index position = m * n - 1; position >= 0; position -= 1 + m * n / 499) {
    const tw::Index row = position / n;
    const tw::Index column = position % n;
    double sum = 0;
    for (tw::Index i = 0; i < k; ++i) {
      double weight = w(0, column, i);
      for (tw::Index r = 0; r < rank; ++r) weight += 2.0 * b(0, column, r) * a(0, r, i);
      sum += x(0, row, i) * weight;
    }
    comparison.add(out(0, row, column), sum);
  }
  return comparison.report(2.0 * double(m * (n * k + rank * (n + k))), seconds);
}
