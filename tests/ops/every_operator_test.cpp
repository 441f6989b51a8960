// What must hold for every ready operator, on every target. Operands touch guard pages throughout.

#include "cases/case.hpp"
#include "support/executors.hpp"
#include "support/targets.hpp"
#include "tilewright/device/graph.hpp"

namespace tilewright::test {
namespace {

class EveryOperator : public ::testing::TestWithParam<std::tuple<Operator, Isa>> {
 protected:
  static const Operator& subject() { return std::get<0>(GetParam()); }
  static std::unique_ptr<Case> draw(Draws& draws) {
    return subject().draw(draws, std::get<1>(GetParam()));
  }

  /// Each target gets other seeds.
  static void repeat(unsigned usual, const std::function<void(Draws&)>& check) {
    const unsigned first = 1'000'000 * static_cast<unsigned>(std::get<1>(GetParam()));
    for (unsigned seed = first; seed < first + trials(usual) && !HasFailure(); ++seed) {
      SCOPED_TRACE(::testing::Message() << "seed " << seed);
      Draws draws(seed);
      check(draws);
    }
  }

  void expect_right(Draws& draws) {
    const auto call = draw(draws);
    const TestMatrix out = call->output(draws);
    pool_.resize(draws.among(std::array{1, 2, 5}));
    ASSERT_OK(call->run(out, &pool_));
    EXPECT_TRUE(call->gave(out));
  }

 private:
  ThreadPool pool_{1};
};

INSTANTIATE_TEST_SUITE_P(Ops, EveryOperator,
                         ::testing::Combine(::testing::ValuesIn(all_operators()),
                                            ::testing::ValuesIn(available_isas())),
                         [](const auto& test) {
                           return std::string(name_of(std::get<1>(test.param))) + "_" +
                                  std::get<0>(test.param).name;
                         });

TEST_P(EveryOperator, AgreesWithItsReference) {
  repeat(40, [&](Draws& draws) { expect_right(draws); });
}

TEST_P(EveryOperator, GivesTheSameBitsWhicheverWorkerComesFirst) {
  ThreadPool pool(4);
  ShuffledExecutor shuffled(4);
  repeat(10, [&](Draws& draws) {
    const auto call = draw(draws);
    TestMatrix out = call->output(draws);
    ASSERT_OK(call->run(out, &pool));
    const TestMatrix first = out.copy();
    out.fill([](Index, Index) { return nan; });
    ASSERT_OK(call->run(out, &shuffled));
    EXPECT_TRUE(matches(out, [&](Index i, Index j) { return Expected{first(i, j)}; }));
  });
}

TEST_P(EveryOperator, ReplaysWithTheSameBitsOrRefusesToBeRecorded) {
  const std::string& name = subject().name;
  // These cases also read their results.
  if (subject().distributed || name == "route" || name == "kv_cache") return;
  const bool is_refused = name.starts_with("grouped") || name == "merge_attention";
  ThreadPool pool(3);
  ShuffledExecutor shuffled(3);
  repeat(10, [&](Draws& draws) {
    const auto call = draw(draws);
    TestMatrix out = call->output(draws);
    Executor* const executor = draws.one_in(2) ? static_cast<Executor*>(&pool) : &shuffled;
    Graph graph({executor});
    const Status recorded = graph.record([&] { return call->run(out, executor); });
    EXPECT_EQ(out.written(), 0);
    if (is_refused) {
      EXPECT_TRUE(fails_with(recorded, "cannot record"));
      return;
    }
    ASSERT_OK(recorded);
    for (unsigned round = 0; round < 2; ++round) {
      ASSERT_OK(call->run(out, &pool));
      const TestMatrix direct = out.copy();
      out.fill([](Index, Index) { return nan; });
      ASSERT_OK(graph.replay());
      EXPECT_TRUE(matches(out, [&](Index i, Index j) { return Expected{direct(i, j)}; }));
      call->inputs[0].values.randomize(round);
    }
  });
}

TEST_P(EveryOperator, WritesEveryElementWhenASizeIsEmpty) {
  repeat(3, [&](const Draws& fresh) {
    for (int size = 0, sizes = 1; size < sizes; ++size) {
      SCOPED_TRACE(::testing::Message() << "size " << size);
      Draws draws = fresh;
      draws.empty_size = size;
      expect_right(draws);
      sizes = draws.sizes();
    }
  });
}

TEST_P(EveryOperator, TakesBroadcastInputs) {
  repeat(3, [&](const Draws& fresh) {
    for (const Form form : {Form::one_row, Form::one_column}) {
      Draws draws = fresh;
      draws.input_form = form;
      expect_right(draws);
    }
  });
}

TEST_P(EveryOperator, ReachesOffsetsPast32Bits) {
  repeat(2, [&](const Draws& fresh) {
    for (const Form form : {Form::far_rows, Form::far_columns}) {
      Draws draws = fresh;
      draws.input_form = draws.output_form = form;
      expect_right(draws);
    }
  });
}

TEST_P(EveryOperator, WorksInPlaceWhereThatIsAllowed) {
  repeat(5, [&](Draws& draws) {
    const auto call = draw(draws);
    for (Case::Input& input : call->inputs) {
      if (input.use != Case::Use::may_be_out) continue;
      const TestMatrix before = input.values.copy();
      const TestMatrix out = input.values;
      ASSERT_OK(call->run(out));
      input.values = before;
      EXPECT_TRUE(call->gave(out));
    }
  });
}

TEST_P(EveryOperator, RefusesAnOutputThatOverlapsAnInput) {
  repeat(2, [&](Draws& draws) {
    draws.output_form = Form::padded_rows;  // So that it is no input itself.
    draws.input_form = Form::rows;
    auto call = draw(draws);
    while (call->output(draws).rows() < 2) call = draw(draws);
    const TestMatrix out = call->output(draws);
    for (const Case::Input& input : call->inputs) {
      if (input.use == Case::Use::unshared) continue;
      const TestMatrix& values = input.values;
      const TestMatrix before = values.copy();
      EXPECT_TRUE(fails_with(call->run(out.at(values.array().data())), "overlaps"));
      EXPECT_TRUE(matches(values, [&](Index i, Index j) { return Expected{before(i, j)}; }));
    }
  });
}

TEST_P(EveryOperator, KeepsNanInItsOwnRow) {
  if (subject().mixes_rows) return;
  bool came_through = false;
  for (unsigned seed = 0; seed < trials(4) || (!came_through && seed < 50); ++seed) {
    Draws draws(seed);
    const auto call = draw(draws);
    TestMatrix out = call->output(draws);
    ASSERT_OK(call->run(out));
    const TestMatrix clean = out.copy();
    out.fill([](Index, Index) { return infinity; });
    const Index row = draws.up_to(std::min(clean.rows(), call->inputs[0].values.rows())) - 1;
    TestMatrix& x = call->inputs[0].values;
    x.fill([&](Index i, Index j) { return i == row ? nan : static_cast<f32>(x(i, j)); });
    ASSERT_OK(call->run(out));
    came_through |= std::isnan(out(row, 0));
    for (Index i = 0; i < out.rows() * out.columns(); ++i) {
      const auto [down, across] = std::div(i, out.columns());
      ASSERT_TRUE(down == row || out(down, across) == clean(down, across)) << "seed " << seed;
    }
  }
  EXPECT_TRUE(came_through);
}

}  // namespace
}  // namespace tilewright::test
