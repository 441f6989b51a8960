// Each operation of a worker, on every target, at sizes on both sides of a vector's.

#include "support/matrix.hpp"
#include "tilewright/device/launch.hpp"
#include "tilewright/ops/formats.hpp"

namespace tilewright::test {
namespace {

/// As the ready operators have, so that the linker keeps one copy of the products.
using AnyWorker = Worker<detail::Composition<>::With<FastMath>::Type>;

/// Runs `compute` as one item on each target, and compares the tile that it gives.
void expect_tile(Index rows, Index columns, FunctionRef<Tile(AnyWorker&)> compute,
                 const std::function<Expected(Index, Index)>& expected) {
  AllTargets::for_each_available([&](auto target) {
    const TestMatrix out(rows, columns);
    const auto body = [&](AnyWorker& worker, const Item& /*item*/) {
      worker.store(view(out.matrix()), compute(worker));
    };
    ASSERT_OK(launch<FastMath>({}, body, {.context = {.isa = target.isa, .fast_math = false}}));
    EXPECT_TRUE(matches(out, expected)) << name_of(target.isa) << " " << rows << "x" << columns;
  });
}

/// Small whole numbers, whose sums are exact in any order.
TestMatrix whole_numbers(Index rows, Index columns, DType dtype = DType::f32,
                         Form form = Form::rows) {
  return TestMatrix(rows, columns, dtype, form).fill([](Index row, Index column) {
    return static_cast<f32>((row * 7 + column * column * 3 + row * column) % 23 - 15);
  });
}

Expected fold(const TestMatrix& x, Range rows, Range columns, bool largest = false) {
  double result = largest ? -std::numeric_limits<double>::infinity() : 0;
  for (Index row = rows.begin; row < rows.end(); ++row) {
    for (Index column = columns.begin; column < columns.end(); ++column)
      result = largest ? std::max(result, x(row, column)) : result + x(row, column);
  }
  return {result};
}

constexpr std::array<std::pair<Index, Index>, 5> tile_shapes{
    {{1, 1}, {1, 37}, {19, 1}, {5, 16}, {21, 150}}};

TEST(TileOperations, ReduceAndScan) {
  for (const auto& shape : tile_shapes) {
    const Index m = shape.first;
    const Index n = shape.second;
    const TestMatrix x = whole_numbers(m, n, DType::bf16, Form::columns);
    const auto own = [&](AnyWorker& worker) { return worker.load(view(x.array())); };
    expect_tile(
        m, 1, [&](AnyWorker& w) { return w.row_sum(own(w) + 1); },
        [&](Index i, Index) {
          return Expected{fold(x, {i, 1}, {0, n}).value + double(n)};
        });
    expect_tile(
        m, 1, [&](AnyWorker& w) { return w.row_max(own(w)); },
        [&](Index i, Index) {
          return fold(x, {i, 1}, {0, n}, true);
        });
    expect_tile(
        1, n, [&](AnyWorker& w) { return w.column_sum(own(w)); },
        [&](Index, Index j) {
          return fold(x, {0, m}, {j, 1});
        });
    expect_tile(
        1, n, [&](AnyWorker& w) { return w.column_max(own(w)); },
        [&](Index, Index j) {
          return fold(x, {0, m}, {j, 1}, true);
        });
    expect_tile(
        m, n, [&](AnyWorker& w) { return w.column_cumsum(own(w)); },
        [&](Index i, Index j) {
          return fold(x, {0, i + 1}, {j, 1});
        });
    expect_tile(
        m, n, [&](AnyWorker& w) { return w.row_cumsum(own(w)); },
        [&](Index i, Index j) {
          return fold(x, {i, 1}, {0, j + 1});
        });
  }
}

TEST(TileOperations, BroadcastMaskAndTranspose) {
  for (const auto& shape : tile_shapes) {
    const TestMatrix x = whole_numbers(shape.first, shape.second);
    const auto compute = [&](AnyWorker& w) {
      const Tile own = w.load(view(x.matrix()));
      const auto outer = own.rows({0, 1}) * own.columns({0, 1});
      return w.transpose(w.evaluate(lower_triangle(own, 2, 100) + upper_triangle(outer, -1)));
    };
    expect_tile(shape.second, shape.first, compute, [&](Index j, Index i) {
      return Expected{(j <= i + 2 ? x(i, j) : 100) + (j >= i - 1 ? x(0, j) * x(i, 0) : 0)};
    });
  }
}

TEST(TileOperations, MultiplyTilesOfSeveralBandsAndSteps) {
  const TestMatrix a = whole_numbers(243, 131);
  const TestMatrix b = whole_numbers(131, 19);
  const auto compute = [&](AnyWorker& w) {
    const Tile left = w.load(view(a.matrix()));
    const Tile right = w.load(view(b.matrix()));
    w.prefetch(view(a.matrix()));
    const Tile sums = w.matmul(left, right);
    w.matmul_add(sums, left, right);
    return sums;
  };
  expect_tile(243, 19, compute,
              [&](Index i, Index j) { return Expected{2 * product_at(a, b, i, j).value}; });
}

TEST(TileOperations, SolveReadsOnlyTheLowerTriangle) {
  constexpr Index size = 9;
  for (const Diagonal diagonal : {Diagonal::stored, Diagonal::unit}) {
    const bool unit = diagonal == Diagonal::unit;
    const TestMatrix lower = TestMatrix(size, size).fill([&](Index i, Index j) {
      return j < i ? static_cast<f32>((i + j) % 3 - 1) : j > i || unit ? nan : 2;
    });
    const TestMatrix x = whole_numbers(size, 150);
    const TestMatrix b = TestMatrix(size, 150).fill([&](Index i, Index j) {
      double sum = x(i, j) * (unit ? 1 : 2);
      for (Index k = 0; k < i; ++k) sum += lower(i, k) * x(k, j);
      return static_cast<f32>(sum);
    });
    const auto compute = [&](AnyWorker& w) {
      const Tile own = w.load(view(b.matrix()));
      w.solve_lower(w.load(view(lower.matrix())), own, diagonal);
      return own;
    };
    expect_tile(size, 150, compute, [&](Index i, Index j) { return Expected{x(i, j)}; });
  }
}

TEST(TileOperations, GatherAndScatter) {
  const TestMatrix x = whole_numbers(6, 21, DType::f16);
  const std::vector<Index> rows{5, 0, 5};
  expect_tile(
      3, 21, [&](AnyWorker& w) { return w.gather(view(x.array()), rows); },
      [&](Index i, Index j) { return Expected{x(i == 1 ? 0 : 5, j)}; });
  expect_tile(
      3, 1,
      [&](AnyWorker& w) {
        return w.gather_columns(w.load(view(x.array()).rows({0, 3})), rows, 2);
      },
      [&](Index i, Index) { return Expected{i == 1 ? 0 : x(i, 3)}; });

  const TestMatrix to(6, 21);
  const auto scatter = [&](AnyWorker& w) {
    const Tile own = w.load(view(x.array()));
    w.scatter(view(to.matrix()), std::vector<Index>{5, 4, 3, 2, 1, 0}, own);
    w.scatter_add(view(Array<f32>(to.matrix())), rows, own.rows({0, 3}), w.tile(3, 1, 2));
    return w.load(view(to.matrix()));
  };
  expect_tile(6, 21, scatter, [&](Index i, Index j) {
    return Expected{x(5 - i, j) + 2 * (i == 5 ? x(0, j) + x(2, j) : i == 0 ? x(1, j) : 0)};
  });
}

TEST(TileOperations, AViewsRowsRunOnThroughItsBatch) {
  // Three matrices of two rows, which lie apart.
  const TestMatrix x = whole_numbers(9, 5);
  const Array<f32> batch = array(x.matrix().data(), {3, 2, 5}, {15, 5, 1});
  const auto compute = [&](AnyWorker& w) {
    return w.matmul(view(batch).rows({1, 4}), transposed(view(batch).matrix(2)));
  };
  expect_tile(4, 2, compute, [&](Index i, Index j) {
    return product_at(x, x.slice({6, 2}, {0, 5}).transposed(), (i + 1) / 2 * 3 + (i + 1) % 2, j);
  });
}

TEST(TileOperations, AnOnlineSoftmaxGivesTheMeansOfAWholeOne) {
  // The first row has no weights, and the second none in its first tile.
  const TestMatrix scores = TestMatrix(5, 40).fill([](Index i, Index j) {
    const Index score = 1000 + (i * j) % 7 + j / 9;
    return i == 0 || (i == 1 && j < 25) ? -infinity : static_cast<f32>(score);
  });
  const TestMatrix values = whole_numbers(40, 3);
  const auto compute = [&](AnyWorker& w) {
    const OnlineSoftmax first(w.tile(5, 5));
    const OnlineSoftmax second(w.tile(5, 5));
    first.clear(w);
    second.clear(w);
    for (const Range keys : w.steps({0, 40}, 9)) {
      const OnlineSoftmax& own = keys.begin < 18 ? first : second;
      const Tile weights = w.load(view(scores.matrix()).columns(keys));
      own.update(w, weights);
      w.matmul_add(own.sums(), weights, view(values.matrix()).rows(keys));
    }
    first.merge(w, second);
    return first.means(w);
  };
  expect_tile(5, 3, compute, [&](Index i, Index j) {
    double sum = 0;
    double total = 0;
    for (Index key = 0; key < 40; ++key) {
      total += std::exp(scores(i, key) - 1000);
      sum += std::exp(scores(i, key) - 1000) * values(key, j);
    }
    return Expected{i == 0 ? 0 : sum / total, 2e-5};
  });
}

TEST(TileOperations, MatmulTakesAnyPartOfWeightsInAnyFormat) {
  const TestMatrix x = TestMatrix(7, 96).randomize(1);
  const TestMatrix w = whole_numbers(50, 96, DType::bf16).fill([](Index i, Index j) {
    return j % 32 == 0 ? 127 : static_cast<f32>((i * j) % 100 - 50);  // Exact in q8_0.
  });
  const auto packed = pack(w.matrix<bf16>());
  const auto quantized =
      ops::quantize(w.array(), "q8_0")->quantized()->with_activations(ActivationFormat::floating);
  for (const WeightView& weights :
       {WeightView(w.array()), WeightView(*packed), WeightView(*quantized)}) {
    const auto part = transposed(weights).columns({5, 40});  // It begins within a panel.
    const auto compute = [&](AnyWorker& worker) {
      const Tile wide = worker.tile(7, 45, 1);
      const Staged early = worker.stage(view(x.matrix()).columns({0, 32}));
      worker.matmul_into(wide.columns({5, 40}), early, part.rows({0, 32}));
      worker.matmul_add(wide.columns({5, 40}), view(x.matrix()).columns({32, 64}),
                        part.rows({32, 64}));
      return wide;
    };
    expect_tile(7, 45, compute, [&](Index i, Index j) {
      return j < 5 ? Expected{1} : product_at(x, w.transposed(), i, j);
    });
  }
  const auto miscut = [&](AnyWorker& worker, const Item& /*item*/) {
    worker.matmul(worker.tile(1, 8), transposed(WeightView(*packed)).rows({8, 8}));
  };
  EXPECT_TRUE(fails_with(launch<FastMath>({}, miscut), "only at multiples of 32"));
}

}  // namespace
}  // namespace tilewright::test
