#pragma once

#include "support/matrix.hpp"

namespace tilewright::test {

/// A random ReGLU network.
struct Network {
  TestMatrix gate;
  TestMatrix up;
  TestMatrix down;

  Network(DType dtype, Index size, Index inner, unsigned seed = 1)
      : gate(inner, size, dtype), up(inner, size, dtype), down(size, inner, dtype) {
    for (TestMatrix* layer : {&gate, &up, &down}) layer->randomize(seed++);
  }

  /// One token's result. `hidden_error` is how far the intermediate may be rounded.
  std::vector<Expected> of(const TestMatrix& x, Index token, double hidden_error = 0) const {
    const double rounding = 0x1p-23 * std::sqrt(static_cast<double>(up.rows() + 4 * up.columns()));
    std::vector<Expected> result(static_cast<std::size_t>(down.rows()));
    for (Index i = 0; i < up.rows(); ++i) {
      const auto [first, first_size] = dot(x, token, gate, i);
      const auto [second, second_size] = dot(x, token, up, i);
      const double hidden = std::max(first, 0.0) * second;
      const double error =
          rounding * (first_size * std::abs(second) + second_size * std::abs(first)) +
          hidden_error * std::abs(hidden);
      for (Index n = 0; Expected & sum : result) {
        sum.value += hidden * down(n, i);
        sum.tolerance += error * std::abs(down(n++, i));
      }
    }
    return result;
  }

  ::testing::AssertionResult gives(const TestMatrix& out, const TestMatrix& x,
                                   double hidden_error = 0) const {
    std::vector<std::vector<Expected>> rows;
    for (Index token = 0; token < x.rows(); ++token) rows.push_back(of(x, token, hidden_error));
    return matches(
        out, [&](Index row, Index column) { return detail::nth(detail::nth(rows, row), column); });
  }

 private:
  /// And the sum of its terms' sizes.
  static std::pair<double, double> dot(const TestMatrix& x, Index token, const TestMatrix& layer,
                                       Index row) {
    std::pair<double, double> sums;
    for (Index k = 0; k < x.columns(); ++k) {
      sums.first += x(token, k) * layer(row, k);
      sums.second += std::abs(x(token, k) * layer(row, k));
    }
    return sums;
  }
};

}  // namespace tilewright::test
