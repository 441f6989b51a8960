#include "tilewright/ops/sample.hpp"

#include <numeric>

#include "support/draws.hpp"

namespace tilewright::test {
namespace {

/// Each token's probability, by sorting them all.
std::vector<double> chances_of(const std::vector<f32>& logits, const ops::SampleOptions& options) {
  std::vector<std::size_t> kept(logits.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::ranges::stable_sort(kept, std::greater(), [&](std::size_t i) { return logits[i]; });
  const double best = logits[kept[0]];
  const auto weight = [&](std::size_t i, double temperature) {
    return std::exp((logits[i] - best) / temperature);
  };
  const auto total = [&](double temperature) {
    double sum = 0;
    for (const std::size_t i : kept) sum += weight(i, temperature);
    return sum;
  };
  if (options.top_k > 0) kept.resize(std::min(kept.size(), std::size_t(options.top_k)));
  const double judged_at = options.temperature_last ? 1 : options.temperature;
  std::size_t count = 0;
  for (double left = options.top_p * total(judged_at); left > 0 && count < kept.size(); ++count)
    left -= weight(kept[count], judged_at);
  kept.resize(count);
  std::erase_if(kept, [&](std::size_t i) { return weight(i, judged_at) < options.min_p; });

  std::vector<double> chances(logits.size());
  const double sum = total(options.temperature);
  for (const std::size_t i : kept) chances[i] = weight(i, options.temperature) / sum;
  return chances;
}

TEST(Sample, GivesEachKeptTokenItsShareOfTheUniformNumbers) {
  constexpr int draws_each = 400;
  for (unsigned seed = 0; seed < trials(60); ++seed) {
    Draws draws(seed);
    const Index count = draws.among(std::array{1, 7, 100, 1500});
    const TestMatrix values = TestMatrix(1, count).randomize(seed);
    std::vector<f32> logits;
    for (Index i = 0; i < count; ++i)  // Some are equal, and some are banned.
      logits.push_back(i % 5 == 3 ? -infinity
                                  : std::round(static_cast<f32>(values(0, i)) * 99) / 8);
    const ops::SampleOptions options{draws.among(std::array{0.3, 1.0, 2.5}),
                                     draws.among(std::array{0, 0, 1, 5, 40, 9999}),
                                     draws.among(std::array{1.0, 0.93, 0.41}),
                                     draws.among(std::array{0.0, 0.0, 0.07}), draws.one_in(2)};
    std::vector<int> counts(logits.size());
    for (int i = 0; i < draws_each; ++i) {
      const Result<Index> token = ops::sample(logits, (i + 0.5) / draws_each, options);
      ASSERT_OK(token.status());
      ++counts.at(static_cast<std::size_t>(*token));
    }
    const std::vector<double> chances = chances_of(logits, options);
    for (std::size_t i = 0; i < logits.size(); ++i)
      ASSERT_NEAR(counts[i], chances[i] * draws_each, chances[i] > 0 ? 1.01 : 0) << "seed " << seed;
  }
}

TEST(Sample, IsGreedyAtTemperatureZeroAndAtATinyOne) {
  const std::vector<f32> logits{1, 7, -infinity, 7, 6.999F};
  EXPECT_EQ(*ops::sample(logits, 0.9), 1);
  EXPECT_EQ(*ops::sample(logits, 0.9, {.temperature = 1e-300, .top_p = 0.4}), 1);
}

TEST(Sample, RefusesWhatHasNoAnswer) {
  const auto status = [](const std::vector<f32>& logits, double uniform = 0,
                         const ops::SampleOptions& options = {}) {
    return ops::sample(logits, uniform, options).status();
  };
  EXPECT_TRUE(fails_with(status({1, nan, 2}), "not finite"));
  EXPECT_TRUE(fails_with(status({1, infinity}), "not finite"));
  EXPECT_TRUE(fails_with(status({-infinity, -infinity}), "banned"));
  EXPECT_TRUE(fails_with(status({}), "logits"));
  EXPECT_TRUE(fails_with(status({1}, 1), "uniform"));
  EXPECT_TRUE(fails_with(status({1}, 0, {.temperature = -1}), "temperature"));
  EXPECT_TRUE(fails_with(status({1}, 0, {.top_p = 0}), "top_p"));
}

TEST(Sample, PenalizesEachSeenTokenOnce) {
  std::vector<f32> logits{8, -8, 8, 8};
  EXPECT_TRUE(fails_with(ops::penalize(logits, std::array<Index, 2>{0, 4}, {2}), "seen[1] is 4"));
  ASSERT_OK(ops::penalize(logits, std::array<Index, 4>{0, 1, 3, 0}, {2, 1, 0.25}));
  EXPECT_EQ(logits, (std::vector<f32>{2.5, -17.25, 8, 2.75}));
}

}  // namespace
}  // namespace tilewright::test
