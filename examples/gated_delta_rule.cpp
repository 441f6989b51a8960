// The gated delta rule: linear attention whose state S, of [key size, value size], is carried from
// token to token.
//
//   S = e^g S        S += beta × k (v - Sᵀ k)ᵀ        out = Sᵀ q
//
// It takes a chunk of tokens at a time, so that nearly all the work is matrix products.
//
//   g++ -std=c++20 -O2 -Iinclude examples/gated_delta_rule.cpp -o gated_delta_rule
//   ./gated_delta_rule [HEADS [TOKENS [HEAD_SIZE]]]

#include "checking.hpp"
#include "tilewright/device/launch.hpp"

// Each array has a matrix for each head, and a row for each token.
struct Inputs {
  tw::Array<const float> q, k, v;
  tw::Array<const float> g, beta;  // One column each. g is at most 0.
};

constexpr tw::Index chunk = 32;

// `last_state` is [heads, key size, value size].
tw::Status gated_delta_rule(const Inputs& in, const tw::Array<float>& out,
                            const tw::Array<float>& last_state) {
  const tw::Tiling tiling{.batches = in.q.layout().batch_count(), .depth = {in.q.rows(), chunk}};
  // The body never calls `combine`, so the launch keeps each head's tokens in order on one worker.
  return tw::launch(tiling, [&](auto& worker, const tw::Item& item) {
    const tw::Tile state = worker.state(in.k.columns(), in.v.columns(), 0);
    for (const tw::Range tokens : worker.steps(item.depth, chunk)) {
      const auto own = [&](const auto& array) {
        return tw::view(array).matrix(item.batch).rows(tokens);
      };
      const tw::Tile q = worker.load(own(in.q));
      const tw::Tile k = worker.load(own(in.k));
      const tw::Tile v = worker.load(own(in.v));
      const tw::Tile beta = worker.load(own(in.beta));
      const tw::Tile keys = worker.transpose(k);

      // How much decays from the chunk's start to each token, and from one token to a later one.
      const tw::Tile g = worker.column_cumsum(worker.load(own(in.g)));
      const tw::Tile since_start = worker.evaluate(tw::softmax_weight(g));
      const tw::Tile between =
          worker.evaluate(tw::lower_triangle(tw::softmax_weight(g - worker.transpose(g))));

      // What a token writes depends on what the earlier ones wrote, which is a triangular system.
      const tw::Tile overlaps = worker.matmul(k, keys);
      worker.assign(overlaps, overlaps * between * beta);
      const tw::Tile written = worker.matmul(k, state);
      worker.assign(written, (v - written * since_start) * beta);
      worker.solve_lower(overlaps, written, tw::Diagonal::unit);

      // A query reads the state from before the chunk, and what the chunk has written up to it.
      const tw::Tile scores = worker.matmul(q, keys);
      worker.assign(scores, scores * between);
      const tw::Tile read = worker.matmul(q, state);
      worker.assign(read, read * since_start);
      worker.matmul_add(read, scores, written);
      worker.store(own(out), read);

      const tw::Range last{tokens.size - 1, 1};
      worker.assign(keys, keys * between.rows(last));
      worker.assign(state, state * since_start.rows(last));
      worker.matmul_add(state, keys, written);
    }
    worker.store(tw::view(last_state).matrix(item.batch), state);
  });
}

int main(int count, char** words) {
  const tw::Index heads = size_argument(count, words, 1, 3);
  const tw::Index tokens = size_argument(count, words, 2, 300);
  const tw::Index size = size_argument(count, words, 3, 72);
  const float limit = std::sqrt(3 / float(size));  // Keys are then about 1 long.
  Matrices q(heads, tokens, size, -1, 1);
  Matrices k(heads, tokens, size, -limit, limit);
  Matrices v(heads, tokens, size, -1, 1);
  Matrices g(heads, tokens, 1, -0.1F, 0);
  Matrices beta(heads, tokens, 1, 0, 1);
  Matrices out(heads, tokens, size);
  Matrices last_state(heads, size, size);
  const Inputs inputs{q.array(), k.array(), v.array(), g.array(), beta.array()};
  const double seconds =
      best_seconds([&] { return gated_delta_rule(inputs, out.array(), last_state.array()); });

  // Each column of the state follows the recurrence on its own.
  Comparison comparison(1e-4);
  for (tw::Index head = 0; head < heads; ++head) {
    for (tw::Index column = size - 1; column >= 0; column -= 7) {
      std::vector<double> column_of_state(static_cast<std::size_t>(size));
      double* const state = column_of_state.data();
      for (tw::Index t = 0; t < tokens; ++t) {
        double error = v(head, t, column);
        double read = 0;
        for (double& value : column_of_state) value *= std::exp(g(head, t, 0));
        for (tw::Index i = 0; i < size; ++i) error -= state[i] * k(head, t, i);
        for (tw::Index i = 0; i < size; ++i) state[i] += beta(head, t, 0) * k(head, t, i) * error;
        for (tw::Index i = 0; i < size; ++i) read += state[i] * q(head, t, i);
        comparison.add(out(head, t, column), read);
      }
      for (tw::Index i = 0; i < size; ++i) comparison.add(last_state(head, i, column), state[i]);
    }
  }
  // Three products with the state, three within the chunk, and the solve.
  return comparison.report(double(heads * tokens * size * (6 * size + 7 * chunk)), seconds);
}
