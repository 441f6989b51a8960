#include "support/matrix.hpp"
#include "support/targets.hpp"
#include "tilewright/epilogue/functions.hpp"

namespace tilewright::test {
namespace {

/// An error may be this many units in the last place of the exact result, plus `of_input` × |x|.
struct Accuracy {
  double units;
  double of_input = 0;
};

/// Spread evenly over all bit patterns, with the special values, and densely where the curves bend.
std::vector<f32> inputs() {
  std::vector<f32> values{0.0F,
                          -0.0F,
                          infinity,
                          -infinity,
                          nan,
                          -1,
                          1,
                          0x1p-149F,
                          88.72F,
                          -103.9F,
                          std::numeric_limits<f32>::max(),
                          std::numeric_limits<f32>::lowest()};
  const char* dense = std::getenv("TILEWRIGHT_TEST_MATH_STEP");
  const std::uint64_t step = dense != nullptr ? std::stoul(dense) : 65521;
  for (std::uint64_t bits = 0; bits < 1ULL << 32; bits += step)
    values.push_back(std::bit_cast<f32>(static_cast<std::uint32_t>(bits)));
  for (int i = -20000; i <= 20000; ++i) values.push_back(static_cast<f32>(i) * 0.00071F);
  return values;
}

void expect_near(const std::vector<f32>& x, const std::vector<f32>& y, double (*exact)(double),
                 Accuracy accuracy) {
  double worst = 0;
  f32 worst_at = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double wanted = exact(x[i]);
    const auto rounded = static_cast<f32>(wanted);
    if (!std::isfinite(rounded) || !std::isfinite(x[i]) || !std::isfinite(y[i])) {
      ASSERT_TRUE(std::isnan(rounded) ? std::isnan(y[i]) : y[i] == rounded)
          << "f(" << x[i] << ") is " << y[i] << ", not " << rounded;
      continue;
    }
    const double unit = std::ldexp(1.0, std::max(std::ilogb(rounded), -126) - 23);
    const double share =
        std::abs(y[i] - wanted) /
        (accuracy.units * unit + accuracy.of_input * std::min(std::abs(x[i]), 16.0F));
    if (share > worst) worst_at = x[i];
    worst = std::max(worst, share);
  }
  EXPECT_LE(worst, 1) << "of the allowed error, at " << worst_at;
}

template <class Function>
void expect_accuracy(const Function& function, double (*exact)(double), Accuracy accuracy) {
  SCOPED_TRACE(function.name);
  const std::vector<f32> x = inputs();
  for_each_target([&]<class Target>(Target) {
    std::vector<f32> y(x.size(), nan);
    tile::generate<Target>(row_major(y.data(), 1, std::ssize(y)),
                           [&, in = row_major(x.data(), 1, std::ssize(x))](const auto& lanes)
                               TILEWRIGHT_INLINE { return function(lanes.read(in)); });
    expect_near(x, y, exact, accuracy);
  });
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// x × gate, with its limit at -∞.
double gated(double x, double gate) { return gate == 0 ? 0 : x * gate; }

TEST(VectorMath, ElementaryFunctionsHaveTheirStatedAccuracy) {
  expect_accuracy(tw::exp, [](double x) { return std::exp(x); }, {2});
  expect_accuracy(tw::log, [](double x) { return std::log(x); }, {2});
  expect_accuracy(tw::log1p, [](double x) { return std::log1p(x); }, {2});
  expect_accuracy(tw::tanh, [](double x) { return std::tanh(x); }, {3});
  expect_accuracy(tw::erf, [](double x) { return std::erf(x); }, {2});
  expect_accuracy(tw::sigmoid, logistic, {3});
  expect_accuracy(tw::sqrt, [](double x) { return std::sqrt(x); }, {0.5});
}

TEST(VectorMath, ActivationsHaveTheirStatedAccuracy) {
  expect_accuracy(tw::relu, [](double x) { return x < 0 ? 0 : x; }, {0.5});
  expect_accuracy(tw::silu, [](double x) { return gated(x, logistic(x)); }, {4, 1e-37});
  expect_accuracy(tw::gelu, [](double x) { return gated(x, std::erfc(-x / std::sqrt(2.0)) / 2); },
                  {1, 3e-7});
  expect_accuracy(
      tw::gelu_tanh,
      [](double x) { return gated(x, logistic(1.5957691216057308 * (x + 0.044715 * x * x * x))); },
      {1, 2e-7});
}

}  // namespace
}  // namespace tilewright::test
