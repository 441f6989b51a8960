#pragma once

#include "support/matrix.hpp"

namespace tilewright::test {

/// From a scaled score, its query and its key to what the softmax takes.
using ScoreRule = std::function<double(double, Index, Index)>;

/// The first query stands at key `first`.
inline ScoreRule causal_from(Index first) {
  return [first](double score, Index query, Index key) {
    return key <= first + query ? score : -HUGE_VAL;
  };
}

/// One head's random operands.
struct Head {
  TestMatrix query;
  TestMatrix key;
  TestMatrix value;

  Head(DType dtype, Index queries, Index keys, Index size, Index value_size, Form form = Form::rows)
      : query(queries, size, dtype, form),
        key(keys, size, dtype, form),
        value(keys, value_size, dtype, form) {
    query.randomize(1);
    key.randomize(2);
    value.randomize(3);
  }

  /// `weight_error` is how far the softmax's weights may be rounded.
  ::testing::AssertionResult gives(const TestMatrix& out, const ScoreRule& rule,
                                   double weight_error = 0) const {
    std::vector<std::vector<double>> weights;
    for (Index row = 0; row < query.rows(); ++row) weights.push_back(weights_of(row, rule));
    const double error = weight_error + 0x1p-23 * static_cast<double>(query.columns() + key.rows());
    return matches(out, [&](Index row, Index column) {
      Expected sum;
      for (Index i = 0; i < key.rows(); ++i) {
        const double weight = detail::nth(detail::nth(weights, row), i);
        if (weight == 0) continue;
        sum = {sum.value + weight * value(i, column),
               sum.tolerance + error * weight * std::abs(value(i, column))};
      }
      return sum;
    });
  }

 private:
  std::vector<double> weights_of(Index row, const ScoreRule& rule) const {
    std::vector<double> weights;
    double total = 0;
    for (Index i = 0; i < key.rows(); ++i) {
      double dot = 0;
      for (Index k = 0; k < key.columns(); ++k) dot += query(row, k) * key(i, k);
      total += weights.emplace_back(std::exp(rule(dot / std::sqrt(key.columns()), row, i)));
    }
    for (double& weight : weights) weight = total > 0 ? weight / total : 0;
    return weights;
  }
};

}  // namespace tilewright::test
