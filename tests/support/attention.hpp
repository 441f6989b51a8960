#pragma once

#include "support/reference.hpp"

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
    const double error = weight_error + 0x1p-23 * static_cast<double>(query.columns() + key.rows());
    std::vector<Row> values;
    for (Index i = 0; i < value.rows(); ++i) values.push_back(row_of(value, i));
    return matches_rows(out, [&](Index row) {
      std::vector<double> scores;
      for (const Expected& dot : times(row_of(query, row), key))
        scores.push_back(rule(dot.value / std::sqrt(key.columns()), row, std::ssize(scores)));
      return weighted_mean(scores, values, value.columns(), error);
    });
  }
};

}  // namespace tilewright::test
