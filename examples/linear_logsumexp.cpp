// The log-sum-exp of each row of x × wᵀ, without storing those logits. docs/new_operator.md builds
// this program step by step.
//
//   g++ -std=c++20 -O2 -Iinclude examples/linear_logsumexp.cpp -o linear_logsumexp
//   ./linear_logsumexp [TOKENS [VOCABULARY [HIDDEN]]]

#include "checking.hpp"
#include "tilewright/device/launch.hpp"

// x is [tokens, hidden], w is [vocabulary, hidden] and out is [tokens, 1].
tw::Status linear_logsumexp(const tw::Array<const float>& x, const tw::PackedWeights<float>& w,
                            const tw::Array<float>& out) {
  const tw::Tiling tiling{.rows = {x.rows(), 256}, .depth = {w.n(), 512}};
  return tw::launch(tiling, [&](auto& worker, const tw::Item& item) {
    const tw::Staged tokens = worker.stage(tw::view(x).rows(item.rows));
    const auto softmax = tw::OnlineSoftmax::begin(worker, item);
    for (const tw::Range words : worker.steps(item.depth, tiling.depth.block)) {
      const tw::Tile logits = worker.matmul(tokens, tw::transposed(w).columns(words));
      softmax.update(worker, logits);
    }
    const auto merge = [&](const tw::Tile& into, const tw::Tile& from) {
      tw::OnlineSoftmax(into).merge(worker, tw::OnlineSoftmax(from));
    };
    if (worker.combine(softmax.state(), merge))
      worker.store(tw::view(out).rows(item.rows), softmax.log_sum_exp());
  });
}

int main(int count, char** words) {
  const tw::Index m = size_argument(count, words, 1, 100);
  const tw::Index n = size_argument(count, words, 2, 5000);
  const tw::Index k = size_argument(count, words, 3, 256);
  Matrices x(1, m, k, -1, 1);
  Matrices w(1, n, k, -0.5F, 0.5F);
  Matrices out(1, m, 1);
  const auto packed = tw::pack(w.array());
  exit_on_error(packed.status());
  const double seconds =
      best_seconds([&] { return linear_logsumexp(x.array(), *packed, out.array()); });

  Comparison comparison(1e-5);
  for (tw::Index row = m - 1; row >= 0; row -= 1 + m / 8) {
    double total = 0;
    for (tw::Index word = 0; word < n; ++word) {
      double logit = 0;
      for (tw::Index i = 0; i < k; ++i) logit += double{x(0, row, i)} * w(0, word, i);
      total += std::exp(logit);
    }
    comparison.add(out(0, row, 0), std::log(total));
  }
  return comparison.report(2.0 * double(m * n * k), seconds);
}
