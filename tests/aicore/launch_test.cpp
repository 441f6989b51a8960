// These tests run tile programs on the chips, and compare them with the same bodies on the CPU.

#include <random>

#include "support/matrix.hpp"
#include "tilewright/aicore.hpp"

namespace tilewright {
namespace {

using test::fails_with;

using Cpu = Targets<arch::Portable>;

/// A matrix of f32 with seeded values.
struct Floats {
  Index rows;
  Index columns;
  std::vector<f32> values = std::vector<f32>(static_cast<std::size_t>(rows * columns));

  Floats& randomize(unsigned seed) {
    std::mt19937 random(seed);
    for (f32& value : values) value = std::uniform_real_distribution<f32>(-1, 1)(random);
    return *this;
  }

  RowMajor<f32> matrix() { return row_major(values.data(), rows, columns); }
  View<f32> all() { return view(matrix()); }
};

::testing::AssertionResult are_close(const Floats& own, const Floats& expected) {
  f32 largest = 0;
  for (const f32 value : expected.values) largest = std::max(largest, std::abs(value));
  if (largest == 0) return ::testing::AssertionFailure() << "the CPU wrote nothing";
  for (std::size_t i = 0; i < own.values.size(); ++i) {
    if (!(std::abs(own.values[i] - expected.values[i]) <= 2e-5F * largest))
      return ::testing::AssertionFailure()
             << i << ": " << own.values[i] << " is not " << expected.values[i];
  }
  return ::testing::AssertionSuccess();
}

class TilePrograms : public ::testing::TestWithParam<std::size_t> {
 protected:
  /// `body_for(out)` gives a body that writes to that view.
  void expect_as_on_cpu(const Tiling& tiling, Index rows, Index columns, const auto& body_for,
                        std::string_view schedule = "data_parallel") {
    Floats expected{rows, columns};
    ASSERT_OK(launch<Cpu>(tiling, body_for(expected.all()), {.schedule = "data_parallel"}));
    Floats own{rows, columns};
    ASSERT_OK(launch<arch::AtlasA2>(tiling, body_for(own.all()),
                                    {.schedule = schedule, .workers = 3, .on_chip = &on_chip}));
    EXPECT_TRUE(are_close(own, expected)) << schedule;
  }

  Status run(const auto& body) { return launch<arch::AtlasA2>({}, body, {.on_chip = &on_chip}); }

  aicore::Report report;
  aicore::Options on_chip{.report = &report, .chip = aicore::chips[GetParam()]};
};

INSTANTIATE_TEST_SUITE_P(Chips, TilePrograms, ::testing::Values(0, 1));

auto log_sum_exp(const View<f32>& x, const PackedWeights<f32>& w, Index step,
                 const View<f32>& out) {
  return [=, &w](auto& worker, const Item& item) {
    const Staged tokens = worker.stage(x.rows(item.rows));
    const auto softmax = OnlineSoftmax::begin(worker, item);
    for (const Range words : worker.steps(item.depth, step))
      softmax.update(worker, worker.matmul(tokens, transposed(w).columns(words)));
    const auto merge = [&](const Tile& into, const Tile& from) {
      OnlineSoftmax(into).merge(worker, OnlineSoftmax(from));
    };
    if (worker.combine(softmax.state(), merge))
      worker.store(out.rows(item.rows), softmax.log_sum_exp());
  };
}

TEST_P(TilePrograms, AReductionTakesEveryScheduleAndSize) {
  std::mt19937 random(1);
  const auto size = [&](Index most) {
    return std::uniform_int_distribution<Index>(1, most)(random);
  };
  for (const char* schedule :
       {"auto", "data_parallel", "stream_k", "split_k", "single_core_split_k"}) {
    for (const Index block : {1, 7, 256}) {
      Floats x{size(block + 40), size(90)};
      Floats w{size(1200), x.columns};
      const auto packed = pack(w.randomize(1).matrix());
      const Index step = block == 256 ? 512 : 16 * size(12);
      on_chip.preload_stages = size(4) - 1;
      x.randomize(2);
      expect_as_on_cpu(
          {.rows = {x.rows, block}, .depth = {w.rows, step}}, x.rows, 1,
          [&](const View<f32>& out) { return log_sum_exp(x.all(), *packed, step, out); }, schedule);
    }
  }
}

TEST_P(TilePrograms, WeightsAtOneAddressKeepTheirOwnStrides) {
  Floats x{4, 16};
  Floats w{16, 16};
  x.randomize(1);
  w.randomize(2);
  const auto rows_apart = [&](Index stride) {
    return WeightView(
        AnyArray(w.values.data(), DType::f32,
                 ArrayLayout(std::array<Index, 2>{8, 16}, std::array<Index, 2>{stride, 1})));
  };
  const WeightView first = rows_apart(16);
  const WeightView every_second = rows_apart(32);
  expect_as_on_cpu({}, 4, 8, [&](const View<f32>& out) {
    return [&, out](auto& worker, const Item& /*item*/) {
      const Staged rows = worker.stage(x.all());
      const Tile one = worker.matmul(rows, transposed(first));
      worker.store(out, one + worker.matmul(rows, transposed(every_second)));
    };
  });
}

TEST_P(TilePrograms, TheCubeAndTheVectorCoresOverlap) {
  Floats x{128, 32};
  Floats w{8192, 32};
  Floats out{128, 1};
  const auto packed = pack(w.matrix());
  on_chip.arithmetic = aicore::Arithmetic::skipped;
  const auto microseconds = [&](Index lag) {
    on_chip.preload_stages = lag;
    // Each product takes the last one's weights, so the cube must wait unless it runs ahead.
    EXPECT_OK(run([&](auto& worker, const Item& /*item*/) {
      const Tile sums = worker.tile(128, 32, 0);
      for (const Range words : worker.steps({0, w.rows}, 128)) {
        const Tile scores = worker.matmul(x.all(), transposed(w.all().rows(words)));
        worker.matmul_add(sums, worker.evaluate(tanh(scores)), w.all().rows(words));
        worker.assign(sums, sums * 0.5F);
      }
      worker.store(out.all(), worker.row_sum(sums));
    }));
    return report.microseconds - report.start_microseconds;
  };
  EXPECT_LT(microseconds(2), 0.7 * microseconds(0));
  const auto has = [&](std::string_view name) {
    return std::ranges::any_of(report.spans,
                               [&](const aicore::Span& span) { return span.name == name; });
  };
  EXPECT_EQ(has("L0C→UB"), on_chip.chip->l0c_to_ub > 0);
  EXPECT_EQ(has("L0C→GM"), on_chip.chip->l0c_to_ub == 0);
}

/// Applies seeded operations to slices of a few tiles, which the cores divide in different ways.
auto shuffled_operations(unsigned seed, Index side, const View<f32>& x, const View<f32>& out) {
  return [=](auto& worker, const Item& item) {
    std::mt19937 random(seed);
    const auto below = [&](Index most) {
      return std::uniform_int_distribution<Index>(0, most - 1)(random);
    };
    const View<f32> own = out.rows(item.rows);
    const std::array tiles{
        worker.load(x.rows(item.rows)), worker.tile(side, side, 0.5F),
        worker.evaluate(tanh(worker.load(x.rows(item.rows)) + column_index * 0.1F))};
    worker.store(own, 0);
    for (const Range turn : worker.steps({0, 25}, 1)) {
      const auto extent = [&] {
        return std::array{side, side, Index{1}, 1 + below(side)}[std::size_t(below(4))];
      };
      const Index h = extent();
      const Index w = extent();
      const auto part = [&](const auto& whole, Index rows, Index columns) {
        const Range down{below(side - rows + 1), rows};
        return whole.rows(down).columns({below(side - columns + 1), columns});
      };
      const auto of = [&](Index later, Index rows, Index columns) {
        return part(detail::nth(tiles, (turn.begin + later) % 3), rows, columns);
      };
      const Tile to = of(0, h, w);
      const Tile from = of(1, h, w);
      const Index k = extent();
      switch (below(11)) {
        case 0:
          worker.assign(to, tanh(to + from));
          break;
        case 1:
          worker.assign(to, sigmoid(from * of(2, 1, w)));
          break;
        case 2:
          worker.assign(to, lower_triangle(from - worker.row_max(of(2, h, k)), 1));
          break;
        case 3:
          worker.assign(to, tanh(worker.column_cumsum(from) + worker.column_max(to)));
          break;
        case 4:
          worker.assign(to, worker.transpose(of(2, w, h)));
          break;
        case 5: {
          const Tile a = of(1, h, k);
          worker.matmul_add(to, a, transposed(of(2, w, k)));
          worker.assign(to, tanh(to * 0.1F));
          break;
        }
        case 6: {
          const auto a = part(x, h, k);
          worker.matmul_into(to, a, of(2, k, w));
          worker.matmul_add(to, of(1, h, 1), x.rows({0, 1}).columns({0, w}));
          worker.assign(to, tanh(to * 0.1F));
          break;
        }
        case 7:
          worker.store(part(own, h, w), from);
          break;
        case 8:
          worker.load_into(to, part(own, h, w), 0.5F);
          break;
        case 9:
          worker.assign(to, tanh(worker.row_cumsum(from) * 0.1F));
          break;
        default:
          worker.assign(to, map(from, [](const auto& v) { return v * v - 0.5F; }));
      }
    }
    worker.store(own, worker.load(own) + tiles[0] + tiles[1] + tiles[2]);
  };
}

TEST_P(TilePrograms, AnySequenceOfOperationsGivesTheCpusResult) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Index side = seed % 20 == 0 ? 270 : 2 + seed % 37;
    const Index rows = (side > 100 ? 1 : 5) * side;
    Floats x{rows, side};
    x.randomize(seed);
    on_chip.preload_stages = seed % 4;
    expect_as_on_cpu({.rows = {rows, side}}, rows, side, [&](const View<f32>& out) {
      return shuffled_operations(seed, side, x.all(), out);
    });
  }
}

TEST_P(TilePrograms, SolvesSelectsAndGathers) {
  Floats x{40, 40};
  Floats gain{1, 40};
  const Norm norm{NormKind::layer, array(gain.randomize(2).values.data(), {40}),
                  array(gain.values.data(), {40})};
  const std::vector<Index> rows{3, 4, 5, 39, 0, 0, 17};
  const std::vector<Index> places{6, 5, 0, 1, 2, 4, 3};
  x.randomize(1);
  expect_as_on_cpu({}, 7, 52, [&](const View<f32>& out) {
    return [&, out](auto& worker, const Item& /*item*/) {
      const Tile solved = worker.gather(x.all(), rows);
      worker.solve_lower(worker.load(x.all().rows({0, 7}).columns({0, 7})), solved, Diagonal::unit);
      worker.matmul_add(solved, worker.stage(x.all(), {.rows = rows, .prologue = norm}), x.all());
      worker.scatter(out.columns({0, 40}), places, solved);
      const Tile values = worker.tile(7, 5, -INFINITY);
      const Tile labels = worker.tile(7, 5, INFINITY);
      worker.keep_largest(values, labels, solved, Index{100});
      worker.sort_largest(values, labels);
      worker.store(out.columns({40, 5}), values,
                   silu(acc) + load(x.matrix().slice({0, 7}, {0, 1})));
      worker.store(out.columns({45, 5}), labels);
      worker.store(out.columns({50, 1}), worker.gather_columns(solved, rows));
      worker.store(out.columns({51, 1}), worker.row_reduce(solved, minimum, INFINITY));
    };
  });
}

TEST_P(TilePrograms, CommitsComeInOrder) {
  Floats x{70, 9};
  const std::vector<Index> rows{1, 1, 0, 2, 1, 0, 2};
  x.randomize(1);
  expect_as_on_cpu({.rows = {70, 7}}, 3, 9, [&](const View<f32>& out) {
    return InOrder{[&](auto& worker, const Item& item) {
                     worker.load_into(worker.state(7, 9), x.all().rows(item.rows));
                   },
                   [&, out](auto& worker, const Item& /*item*/) {
                     worker.store(out, worker.load(out) * 0.5F);
                     worker.scatter_add(out, rows, worker.state(7, 9), worker.tile(7, 1, 2));
                   }};
  });
}

TEST_P(TilePrograms, FaultsAreNamedAndNothingIsWritten) {
  Floats out{2, 100'000};
  EXPECT_TRUE(fails_with(
      run([&](auto& worker, const Item&) { worker.store(out.all(), worker.load(out.all()) + 1); }),
      "the tiles overflow UB of vector core 0"));
  const View<f32> corner = out.all().columns({0, 8});
  EXPECT_TRUE(fails_with(
      run([&](auto& worker, const Item&) { worker.store(corner, worker.tile(2, 8) + 1); }),
      "nothing has written UB"));
  EXPECT_TRUE(fails_with(
      run([&](auto& worker, const Item&) { worker.call([](auto, auto) {}, worker.tile(1, 1)); }),
      "CPU code"));
  EXPECT_TRUE(fails_with(run([&](auto& worker, const Item&) { worker.matmul(corner, corner); }),
                         "a's columns must be as many as b's rows"));
  EXPECT_TRUE(
      fails_with(launch<arch::AtlasA2>({.batches = 2},
                                       [&](auto& worker, const Item&) { worker.store(corner, 1); }),
                 "race in GM"));
  EXPECT_EQ(std::ranges::count(out.values, 0), std::ssize(out.values));
}

}  // namespace
}  // namespace tilewright
