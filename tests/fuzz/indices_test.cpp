// Block tables, lengths, offsets, counts, slots, positions and expert ids, with any values.

#include "cases/case.hpp"
#include "support/hostile.hpp"
#include "tilewright/device/graph.hpp"

namespace tilewright::test {
namespace {

TEST(FuzzedIndices, GiveTheReferenceOrAnErrorThatNamesThemBeforeAWrite) {
  for (const Operator& subject : all_operators()) {
    int refusals = 0;
    for (unsigned seed = 0; (seed < trials(300) || refusals == 0) && !HasFailure(); ++seed) {
      SCOPED_TRACE(::testing::Message() << subject.name << ", seed " << seed);
      ASSERT_LT(seed, trials(300) + 100) << "nothing was refused";
      Draws draws(seed);
      const auto call = subject.draw(draws);
      if (call->indices.empty()) break;
      const TestMatrix out = call->output(draws);
      Graph graph;
      const bool replays = seed % 2 == 1 && !subject.distributed &&
                           graph.record([&] { return call->run(out); }).ok();
      auto& [name, values] = detail::nth(call->indices, draws.up_to(std::ssize(call->indices)) - 1);
      for (Index changes = draws.up_to(2); changes > 0; --changes) {
        Index& value = detail::nth(values, draws.up_to(std::ssize(values)) - 1);
        value = hostile_number(draws, value);
      }

      const Status status = replays ? graph.replay() : call->run(out);
      if (status.ok()) {
        EXPECT_TRUE(call->gave(out));
        continue;
      }
      ++refusals;
      // A list that is sound by itself may still not fit another argument.
      EXPECT_TRUE(fails_with(status, name) || (name == "counts" && fails_with(status, "out has")) ||
                  (name == "query_start_loc" && fails_with(status, "seq_lens")))
          << status.message();
      EXPECT_EQ(out.written(), 0);
    }
  }
}

}  // namespace
}  // namespace tilewright::test
