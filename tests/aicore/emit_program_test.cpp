// These tests emit a user's own tile programs, and run that text through the model's checker.

#include <fstream>

#include "device_arrays.hpp"
#include "pto_interpreter.hpp"
#include "support/draws.hpp"
#include "tilewright/aicore.hpp"

namespace tilewright {
namespace {

using aicore::DeviceKernel;
using aicore::Recording;

/// One launch of a kernel's text, on random arrays.
class InterpretedRun {
 public:
  InterpretedRun(const DeviceKernel& kernel, const aicore::Sizes& sizes)
      : launch_(kernel.tiling(sizes)), status_(launch_.status()) {
    if (!status_.ok()) return;
    for (const aicore::DeviceArray& own : launch_->arrays) {
      if (own.workspace_offset) continue;
      auto& array = arrays_.emplace_back(1, own.bytes / element_bytes(own.dtype), own.dtype)
                        .randomize(static_cast<unsigned>(memories_.size()));
      if (own.is_written) array.fill([](Index, Index) { return 1.0F; });
      memories_.emplace_back(static_cast<std::byte*>(array.array().data()), own.bytes);
    }
    status_ = test::PtoInterpreter::run(kernel.text(), *launch_, memories_);
  }

  const Status& status() const { return status_; }

  test::DeviceMatrix matrix(std::string_view name, Index rows, Index columns) const {
    return {*launch_, memories_, name, rows, columns};
  }

  /// Compares an array with `expected(row, column)`.
  ::testing::AssertionResult has(std::string_view name, Index rows, Index columns, double allowed,
                                 const auto& expected) const {
    const test::DeviceMatrix found = matrix(name, rows, columns);
    for (Index i = 0; i < rows * columns; ++i) {
      const auto [row, column] = std::div(i, columns);
      const double right = expected(row, column);
      if (!(std::abs(found(0, row, column) - right) <= allowed * (1 + std::abs(right))))
        return ::testing::AssertionFailure()
               << "element " << i << " is " << found(0, row, column) << ", and not " << right;
    }
    return ::testing::AssertionSuccess();
  }

 private:
  Result<aicore::DeviceLaunch> launch_;
  Status status_;
  std::deque<test::TestMatrix> arrays_;
  std::vector<std::span<std::byte>> memories_;
};

class EmitProgram : public ::testing::TestWithParam<std::size_t> {
 protected:
  Result<DeviceKernel> emit(GemmShape tile, DeviceKernel::Record record) const {
    return DeviceKernel::emit("mine", tile, std::move(record), {.chip = aicore::chips[GetParam()]});
  }

  /// Runs the kernel for some shapes up to `most`, and has `check` look at each run.
  static void for_shapes(const Result<DeviceKernel>& kernel, GemmShape most, const auto& check) {
    ASSERT_TRUE(kernel.ok()) << kernel.status().message();
    // scripts/test gives these files to the assembler.
    std::string name = ::testing::UnitTest::GetInstance()->current_test_info()->name();
    std::ranges::replace(name, '/', '_');
    std::filesystem::create_directories(TILEWRIGHT_EMITTED);
    std::ofstream(TILEWRIGHT_EMITTED "/" + name + ".pto") << kernel->text();
    for (unsigned seed = 0; seed < test::trials(8); ++seed) {
      test::Draws draws(seed);
      const aicore::Sizes sizes{
          {draws.size(most.m), draws.size(most.n), draws.size(most.k)}, 1, draws.up_to(5)};
      SCOPED_TRACE(aicore::detail::shape_text(sizes.shape) + " on " + std::to_string(sizes.cores));
      const InterpretedRun run(*kernel, sizes);
      EXPECT_EQ(run.status().message(), "");
      if (run.status().ok()) check(run, sizes.shape);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Chips, EmitProgram, ::testing::Values(0, 1));

double dot(const test::DeviceMatrix& x, Index row, const test::DeviceMatrix& y, Index other,
           Index size) {
  double sum = 0;
  for (Index i = 0; i < size; ++i) sum += x(0, row, i) * y(0, other, i);
  return sum;
}

TEST_P(EmitProgram, LinearLogsumexpIsSplitAlongItsWords) {
  const auto kernel = emit({32, 64, 64}, [](Recording& call) {
    const auto [m, n, k] = call.shape;
    const Array<f16> x = call.array<f16>("x", {m, k});
    const WeightView w(call.array<f16>("w", {n, k}));
    const Array<f32> out = call.array<f32>("out", {m, 1});
    const auto body = [&](auto& worker, const Item& item) {
      const Staged tokens = worker.stage(view(x).rows(item.rows));
      const auto softmax = OnlineSoftmax::begin(worker, item);
      for (const Range words : worker.steps(item.depth, 64))
        softmax.update(worker, worker.matmul(tokens, transposed(w).columns(words)));
      const auto merge = [&](const Tile& into, const Tile& from) {
        OnlineSoftmax(into).merge(worker, OnlineSoftmax(from));
      };
      if (worker.combine(softmax.state(), merge))
        worker.store(view(out).rows(item.rows), softmax.log_sum_exp());
    };
    return launch<arch::AtlasA2>(schedule::StreamK<>{}, {.rows = {m, 32}, .depth = {n, 64}}, body,
                                 call.launch_options());
  });
  for_shapes(kernel, {100, 700, 600}, [](const InterpretedRun& run, GemmShape shape) {
    const test::DeviceMatrix x = run.matrix("x", shape.m, shape.k);
    const test::DeviceMatrix w = run.matrix("w", shape.n, shape.k);
    EXPECT_TRUE(run.has("out", shape.m, 1, 1e-5, [&](Index row, Index) {
      double total = 0;
      for (Index word = 0; word < shape.n; ++word) total += std::exp(dot(x, row, w, word, shape.k));
      return std::log(total);
    }));
  });
}

TEST_P(EmitProgram, ANormTakesItsWidthFromTheTilingData) {
  std::vector<aicore::Sizes> examples;
  for (unsigned seed = 0; seed < 100; ++seed) {
    test::Draws draws(seed);
    examples.push_back({{draws.size(200), draws.size(512), 1}, 1, draws.up_to(3)});
  }
  const auto record = [](Recording& call) {
    const auto [m, n, k] = call.shape;
    const Array<bf16> x = call.array<bf16>("x", {m, n});
    const Array<f32> gain = call.array<f32>("gain", {1, n});
    const Array<f16> out = call.array<f16>("out", {m, n});
    const auto body = [&, width = f32(n)](auto& worker, const Item& item) {
      const Tile rows = worker.load(view(x).rows(item.rows));
      const Tile root =
          worker.evaluate(tilewright::sqrt(worker.row_sum(rows * rows) / width + 1e-3F));
      worker.store(view(out).rows(item.rows), rows / root * worker.load(view(gain)));
    };
    return launch<arch::AtlasA2>({.rows = {m, 48}}, body, call.launch_options());
  };
  const auto kernel =
      DeviceKernel::emit("norm", examples, record, {.chip = aicore::chips[GetParam()]});
  for_shapes(kernel, {400, 512, 1}, [](const InterpretedRun& run, GemmShape shape) {
    const test::DeviceMatrix x = run.matrix("x", shape.m, shape.n);
    const test::DeviceMatrix gain = run.matrix("gain", 1, shape.n);
    EXPECT_TRUE(run.has("out", shape.m, shape.n, 0x1p-11, [&](Index row, Index column) {
      const double mean = dot(x, row, x, row, shape.n) / static_cast<double>(shape.n);
      return x(0, row, column) / std::sqrt(mean + 1e-3) * gain(0, 0, column);
    }));
  });
  ASSERT_TRUE(kernel.ok());
  EXPECT_TRUE(test::fails_with(kernel->tiling({{8, 600, 1}}).status(), "emit one for this shape"));
}

TEST_P(EmitProgram, TwoProductsAddToTheirOutputAndSumItsColumns) {
  constexpr Index hidden = 40;
  const auto kernel = emit({32, 48, 1}, [](Recording& call) {
    const auto [m, n, k] = call.shape;
    const Array<f32> x = call.array<f32>("x", {m, hidden});
    const Array<f32> up = call.array<f32>("up", {n, hidden});
    const Array<f32> down = call.array<f32>("down", {n, hidden});
    const Array<f32> out = call.array<f32>("out", {m, hidden});
    const Array<f32> totals = call.array<f32>("totals", {ceil_div(m, 32), hidden});
    const auto body = [&](auto& worker, const Item& item) {
      const Tile sums = worker.tile(item.rows.size, hidden, 0);
      for (const Range units : worker.steps(item.depth, 48)) {
        const Tile inner = worker.matmul(view(x).rows(item.rows), transposed(view(up).rows(units)));
        worker.matmul_add(sums, worker.evaluate(silu(inner)), view(down).rows(units));
      }
      std::vector<Index> rows(static_cast<std::size_t>(item.rows.size));
      std::iota(rows.begin(), rows.end(), item.rows.begin);
      worker.scatter_add(view(out), rows, sums, worker.tile(item.rows.size, 1, 2));
      worker.store(view(totals).rows({item.rows.begin / 32, 1}), worker.column_sum(sums));
    };
    return launch<arch::AtlasA2>(schedule::DataParallel<>{}, {.rows = {m, 32}, .depth = {n, 48}},
                                 body, call.launch_options());
  });
  for_shapes(kernel, {130, 300, 1}, [](const InterpretedRun& run, GemmShape shape) {
    const test::DeviceMatrix x = run.matrix("x", shape.m, hidden);
    const test::DeviceMatrix up = run.matrix("up", shape.n, hidden);
    const test::DeviceMatrix down = run.matrix("down", shape.n, hidden);
    const auto sum = [&](Index row, Index column) {
      double own = 0;
      for (Index unit = 0; unit < shape.n; ++unit) {
        const double inner = dot(x, row, up, unit, hidden);
        own += inner / (1 + std::exp(-inner)) * down(0, unit, column);
      }
      return own;
    };
    EXPECT_TRUE(run.has("out", shape.m, hidden, 1e-4,
                        [&](Index row, Index column) { return 1 + 2 * sum(row, column); }));
    EXPECT_TRUE(
        run.has("totals", ceil_div(shape.m, 32), hidden, 1e-4, [&](Index block, Index column) {
          double total = 0;
          for (Index row = 32 * block; row < std::min(32 * block + 32, shape.m); ++row)
            total += sum(row, column);
          return total;
        }));
  });
}

TEST_P(EmitProgram, ItsParametersAreItsArraysInTheirOrder) {
  const auto emit_with = [&](const char* first, Index least_rows, Index launches = 1) {
    return emit({16, 16, 16}, [=](Recording& call) {
      const Array<f32> seldom = call.array<f32>(first, {1, 8});
      const Array<f32> out = call.array<f32>("out", {1, 8});
      const auto body = [&](auto& worker, const Item&) {
        worker.store(view(out), 1);
        if (call.shape.m >= least_rows && call.shape.m % 3 == 1) worker.store(view(seldom), 2);
      };
      for (Index i = 1; i < launches; ++i)
        TILEWRIGHT_TRY(launch<arch::AtlasA2>({}, body, call.launch_options()));
      return launch<arch::AtlasA2>({}, body, call.launch_options());
    });
  };
  const auto kernel = emit_with("seldom", 20);
  ASSERT_TRUE(kernel.ok()) << kernel.status().message();
  EXPECT_LT(kernel->text().find("%seldom:"), kernel->text().find("%out:"));
  using test::fails_with;
  EXPECT_TRUE(fails_with(emit_with("never", 1 << 20).status(), "'never' is not used"));
  EXPECT_TRUE(fails_with(emit_with("Q", 1).status(), "small letters"));
  for (const char* name : {"c0", "out_view", "tiling", "out"})
    EXPECT_TRUE(fails_with(emit_with(name, 1).status(), "is taken")) << name;
  EXPECT_TRUE(fails_with(emit_with("x", 1, 2).status(), "one launch"));
}

TEST_P(EmitProgram, WhatPtoCannotExpressIsRefusedByName) {
  using Change = std::function<Tile(aicore::Worker&, const Tile&)>;
  const auto refusal = [&](const Change& change, bool is_named = true) {
    return emit({16, 16, 16},
                [=](Recording& call) {
                  const Array<f32> x =
                      is_named ? call.array<f32>("x", {16, 16}) : call.matrix<f32>(16, 16);
                  const auto body = [&](auto& worker, const Item&) {
                    const Tile result = change(worker, worker.load(view(x)));
                    worker.store(view(x).columns({0, result.width()}), result);
                  };
                  return launch<arch::AtlasA2>({}, body, call.launch_options());
                })
        .status();
  };
  using test::fails_with;
  const auto in_parts = [](auto& worker, const Tile& x) {
    worker.assign(x.columns({3, 2}), 0);
    return worker.row_sum(x);
  };
  EXPECT_TRUE(fails_with(refusal(in_parts), "parts that meet at column 3"));
  EXPECT_TRUE(fails_with(refusal([](auto& worker, const Tile& x) { return worker.transpose(x); }),
                         "'transpose' cannot be emitted"));
  EXPECT_TRUE(
      fails_with(refusal([](auto& worker, const Tile& x) { return worker.column_cumsum(x); }),
                 "'scan' cannot be emitted"));
  EXPECT_TRUE(fails_with(
      refusal([](auto& worker, const Tile& x) { return worker.row_reduce(x, minimum, 9); }),
      "row_reduce"));
  EXPECT_TRUE(
      fails_with(refusal([](auto&, const Tile& x) { return x; }, false), "Recording::array"));
}

}  // namespace
}  // namespace tilewright
