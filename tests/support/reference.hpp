#pragma once

#include "support/matrix.hpp"

// The operators' definitions in float64. Each value carries how far f32 arithmetic may take it.

namespace tilewright::test {

using Row = std::vector<Expected>;

Expected operator+(Expected x, Expected y);
Expected operator*(Expected x, Expected y);

Row row_of(const TestMatrix& x, Index row);
Row operator+(Row x, const Row& y);
Row operator*(Row x, const Row& y);
Row operator*(Row x, Expected factor);
Row rectified(Row x);

/// With room for each element to move by that share of itself.
Row rounded(Row x, double share);

/// x × weightsᵀ
Row times(const Row& x, const TestMatrix& weights);

/// x / √(mean(x²) + eps), of x - mean(x) if it is `centred`. x must be exact.
Row normalized(Row x, bool centred, double eps);

/// The mean of the rows of `values` under softmax(scores). A score of -∞ hides its row, and one
/// past the last row is a sink. `error` is how far a weight may be off.
Row weighted_mean(std::span<const double> scores, const std::vector<Row>& values, Index size,
                  double error);

/// Whether each row of `out` is as `reference` gives it.
::testing::AssertionResult matches_rows(const TestMatrix& out,
                                        const std::function<Row(Index)>& reference);

}  // namespace tilewright::test
