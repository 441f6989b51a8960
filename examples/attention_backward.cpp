// The gradients of causal flash attention. The softmax's weights are computed again, a tile at a
// time, from the log-sum-exp that the forward pass kept.
//
//   g++ -std=c++20 -O2 -Iinclude examples/attention_backward.cpp -o attention_backward
//   ./attention_backward [HEADS [TOKENS [HEAD_SIZE]]]

#include "checking.hpp"
#include "tilewright/device/launch.hpp"

// Each array has a matrix for each head, and a row for each token.
struct Saved {
  tw::Array<const float> q, k, v, out;
  tw::Array<const float> lse;  // One column.
  float scale;
};

struct Gradients {
  tw::Array<float> q, k, v;
};

constexpr tw::Index block = 144;

tw::Status attention_backward(const Saved& in, const tw::Array<const float>& d_out,
                              const Gradients& d) {
  const tw::Index tokens = in.q.rows();
  const tw::Tiling tiling{.batches = in.q.layout().batch_count(), .depth = {tokens, block}};
  // The depth is the keys. Their gradients are finished step by step, and the queries' are summed.
  return tw::launch(tiling, [&](auto& worker, const tw::Item& item) {
    const auto head = [&](const auto& array) { return tw::view(array).matrix(item.batch); };
    const tw::Tile d_q = worker.state(tokens, in.q.columns(), 0);
    const tw::Tile lse = worker.load(head(in.lse));
    const tw::Tile mean = worker.tile(tokens, 1);  // Of the gradients of a row's weights.
    for (const tw::Range rows : worker.steps({0, tokens}, block)) {
      const auto terms = worker.load(head(in.out).rows(rows)) * worker.load(head(d_out).rows(rows));
      worker.assign(mean.rows(rows), worker.row_sum(terms));
    }

    for (const tw::Range keys : worker.steps(item.depth, block)) {
      const tw::Tile k = worker.evaluate(worker.load(head(in.k).rows(keys)) * in.scale);
      const tw::Tile k_columns = worker.transpose(k);
      const tw::Tile v_columns = worker.transpose(worker.load(head(in.v).rows(keys)));
      const tw::Tile d_k = worker.tile(keys.size, in.k.columns(), 0);
      const tw::Tile d_v = worker.tile(keys.size, in.v.columns(), 0);
      for (const tw::Range rows : worker.steps({keys.begin, tokens - keys.begin}, block)) {
        const auto q = head(in.q).rows(rows);
        const auto d_rows = head(d_out).rows(rows);
        const tw::Tile weights = worker.matmul(q, k_columns);
        worker.assign(weights, tw::softmax_weight(weights - lse.rows(rows)));
        if (rows.begin == keys.begin) worker.assign(weights, tw::lower_triangle(weights));
        worker.matmul_add(d_v, tw::transposed(weights), d_rows);

        const tw::Tile d_scores = worker.matmul(d_rows, v_columns);
        worker.assign(d_scores, weights * (d_scores - mean.rows(rows)));
        worker.matmul_add(d_k, tw::transposed(d_scores), q);
        worker.matmul_add(d_q.rows(rows), d_scores, k);
      }
      worker.store(head(d.k).rows(keys), d_k * in.scale);
      worker.store(head(d.v).rows(keys), d_v);
    }
    const auto add = [&](const tw::Tile& into, const tw::Tile& from) {
      worker.assign(into, into + from);
    };
    if (worker.combine(d_q, add)) worker.store(head(d.q), d_q);
  });
}

int main(int count, char** words) {
  const tw::Index heads = size_argument(count, words, 1, 3);
  const tw::Index tokens = size_argument(count, words, 2, 310);
  const tw::Index size = size_argument(count, words, 3, 40);
  const float scale = 1 / std::sqrt(float(size));
  const auto random = [&] { return Matrices(heads, tokens, size, -2, 2); };
  const auto zeros = [&] { return Matrices(heads, tokens, size); };
  Matrices q = random(), k = random(), v = random(), d_out = random();
  Matrices out = zeros(), exact_q = zeros(), exact_k = zeros(), exact_v = zeros();
  Matrices lse(heads, tokens, 1);

  // The forward pass and the gradients, as a textbook has them.
  std::vector<double> row_of_weights(static_cast<std::size_t>(tokens));
  double* const weights = row_of_weights.data();
  for (tw::Index h = 0; h < heads; ++h) {
    const auto dot = [&](Matrices& x, tw::Index i, Matrices& y, tw::Index j) {
      return std::inner_product(&x(h, i, 0), &x(h, i, 0) + size, &y(h, j, 0), 0.0);
    };
    const auto add = [&](Matrices& to, tw::Index i, double factor, Matrices& from, tw::Index j) {
      for (tw::Index c = 0; c < size; ++c) to(h, i, c) += float(factor * from(h, j, c));
    };
    for (tw::Index i = 0; i < tokens; ++i) {
      double total = 0;
      for (tw::Index j = 0; j <= i; ++j) total += weights[j] = std::exp(scale * dot(q, i, k, j));
      for (tw::Index j = 0; j <= i; ++j) add(out, i, weights[j] /= total, v, j);
      lse(h, i, 0) = float(std::log(total));
      const double mean = dot(d_out, i, out, i);
      for (tw::Index j = 0; j <= i; ++j) {
        const double d_score = scale * weights[j] * (dot(d_out, i, v, j) - mean);
        add(exact_q, i, d_score, k, j);
        add(exact_k, j, d_score, q, i);
        add(exact_v, j, weights[j], d_out, i);
      }
    }
  }

  Matrices d_q = zeros(), d_k = zeros(), d_v = zeros();
  const Saved saved{q.array(), k.array(), v.array(), out.array(), lse.array(), scale};
  const Gradients gradients{d_q.array(), d_k.array(), d_v.array()};
  const double seconds =
      best_seconds([&] { return attention_backward(saved, d_out.array(), gradients); });

  Comparison comparison(1e-4);
  for (tw::Index i = 0; i < heads * tokens * size; ++i) {
    comparison.add(d_q.array().data()[i], exact_q.array().data()[i]);
    comparison.add(d_k.array().data()[i], exact_k.array().data()[i]);
    comparison.add(d_v.array().data()[i], exact_v.array().data()[i]);
  }
  // Five products, for each query and each key that it sees.
  return comparison.report(5.0 * double(heads * tokens * (tokens + 1) * size), seconds);
}
