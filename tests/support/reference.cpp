#include "support/reference.hpp"

namespace tilewright::test {

using detail::nth;

namespace {
constexpr double f32_rounding = 0x1p-24;
}

Expected operator+(Expected x, Expected y) {
  return {x.value + y.value,
          x.tolerance + y.tolerance + f32_rounding * (std::abs(x.value) + std::abs(y.value))};
}

Expected operator*(Expected x, Expected y) {
  const double product = x.value * y.value;
  return {product, x.tolerance * (std::abs(y.value) + y.tolerance) +
                       y.tolerance * std::abs(x.value) + f32_rounding * std::abs(product)};
}

Row row_of(const TestMatrix& x, Index row) {
  Row values(static_cast<std::size_t>(x.columns()));
  for (Index column = 0; Expected & value : values) value = {x(row, column++)};
  return values;
}

Row operator+(Row x, const Row& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = x[i] + y.at(i);
  return x;
}

Row operator*(Row x, const Row& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = x[i] * y.at(i);
  return x;
}

Row operator*(Row x, Expected factor) {
  for (Expected& value : x) value = value * factor;
  return x;
}

Row rectified(Row x) {
  for (Expected& value : x) value.value = std::max(value.value, 0.0);
  return x;
}

Row rounded(Row x, double share) {
  for (auto& [value, tolerance] : x) tolerance += share * (std::abs(value) + tolerance);
  return x;
}

Row times(const Row& x, const TestMatrix& weights) {
  // Rounding errors mostly cancel, but those of equal terms may all go one way.
  const double terms = detail::real(weights.columns());
  const bool alike =
      std::ranges::adjacent_find(x, std::not_equal_to(), &Expected::value) == x.end();
  const double summing = f32_rounding * std::max(2 * std::sqrt(terms), alike ? terms : 0);
  Row result(static_cast<std::size_t>(weights.rows()));
  for (Index n = 0; Expected & sum : result) {
    for (Index k = 0; k < weights.columns(); ++k) {
      const double weight = weights(n, k);
      const auto [value, tolerance] = nth(x, k);
      sum.value += value * weight;
      sum.tolerance += (tolerance + summing * std::abs(value)) * std::abs(weight);
    }
    ++n;
  }
  return result;
}

Row normalized(Row x, bool centred, double eps) {
  const auto size = static_cast<double>(x.size());
  const double summing = 2 * f32_rounding * (std::sqrt(size) + 2);
  Expected mean;
  for (const Expected& term : centred ? x : Row())
    mean = {mean.value + term.value / size, mean.tolerance + summing * std::abs(term.value) / size};
  double squares = 0;
  for (Expected& term : x) {
    term = {term.value - mean.value, mean.tolerance};
    squares += term.value * term.value / size;
  }
  const double scale = 1 / std::sqrt(squares + eps);
  return x * Expected{scale, scale * summing};
}

Row weighted_mean(std::span<const double> scores, const std::vector<Row>& values, Index size,
                  double error) {
  double total = 0;
  for (const double score : scores) total += std::exp(score);
  Row mean(static_cast<std::size_t>(size));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (scores[i] == -HUGE_VAL) continue;
    const double weight = std::exp(scores[i]) / total;
    for (Index column = 0; Expected & sum : mean) {
      const double term = weight * nth(values[i], column++).value;
      sum = {sum.value + term, sum.tolerance + error * std::abs(term)};
    }
  }
  return mean;
}

::testing::AssertionResult matches_rows(const TestMatrix& out,
                                        const std::function<Row(Index)>& reference) {
  Row current;
  return matches(out, [&](Index row, Index column) {
    if (column == 0) current = reference(row);
    return current.at(static_cast<std::size_t>(column));
  });
}

}  // namespace tilewright::test
