// Attention, Ffn and Moe with a user's own parts.

#include "support/attention.hpp"
#include "support/executors.hpp"
#include "support/feed_forward.hpp"

#include "tilewright/tilewright.hpp"

namespace tilewright::test {
namespace {

using Portable = Targets<arch::Portable>;
using PlainFfn = Ffn<f32>::with<Portable>;
using PlainMoe = Moe<f32>::with<Portable>;

const auto reglu = relu(acc) * acc2;

FeedForwardWeights weights_of(const Network& network) {
  return {network.up.array(), network.down.array(), network.gate.array()};
}

/// Each query sees three of every four keys in its own chunk of 32, with a bias for each key.
struct Chunked {
  Matrix<const f32> bias;
  std::atomic<Index>* scored;

  static Range keys(const attention::Query& query) { return {round_down(query.position, 32), 32}; }

  struct Row {
    const Chunked& variant;

    auto score(const auto& scaled, const auto& at) const {
      *variant.scored += at.lanes.count;
      return scaled + at.read(variant.bias);
    }
    static auto mask(const auto& at) { return round_to_integer(at.key / 2) * 2 - at.key >= 0; }
  };

  Row for_query(const attention::Query& /*query*/) const { return {*this}; }
};

TEST(Attention, AVariantsHooksAllCountAndItsOtherKeysAreSkipped) {
  const Head head(DType::f32, 200, 200, 8, 8);
  const TestMatrix bias = TestMatrix(1, 200).randomize(4);
  const TestMatrix out(200, 8);
  std::atomic<Index> scored{0};
  ShuffledExecutor executor(7);
  const Attention<f32>::with<Portable>::with<Chunked> chunked(
      {.context = {&executor}, .choice = {.tile = {{50, 16}}, .workers = 7}},
      {bias.matrix(), &scored});
  ASSERT_OK(chunked.run(head.query.array(), head.key.array(), head.value.array(), out.array()));
  EXPECT_TRUE(head.gives(out, [&](double score, Index query, Index key) {
    return key / 32 == query / 32 && key % 4 != 1 ? score + bias(0, key) : -HUGE_VAL;
  }));
  EXPECT_LE(scored, 200 * 32);
}

struct FirstKeys {
  std::atomic<Index>* scored;

  static auto mask(const auto& at) { return at.key < 10; }
  auto score(const auto& scaled, const auto& at) const {
    *scored += at.lanes.count;
    return scaled;
  }
};

TEST(Attention, TilesThatAMaskHidesWholeAreNeitherScoredNorRead) {
  constexpr Index keys = 2048;
  const Head head(DType::f32, 30, 16, 8, 8);
  const TestMatrix out(30, 8);
  // Past the first 16, keys and values lie on the guard pages and beyond.
  const auto longer = [](const TestMatrix& side) {
    return row_major(side.matrix().data(), keys, 8);
  };
  std::atomic<Index> scored{0};
  const Attention<f32, FirstKeys, Portable> first({.choice = {.tile = {{30, 16}}, .workers = 1}},
                                                  {&scored});
  ASSERT_OK(first.run(head.query.array(), longer(head.key), longer(head.value), out.array()));
  EXPECT_TRUE(
      head.gives(out, [](double score, Index, Index key) { return key < 10 ? score : -HUGE_VAL; }));
  EXPECT_LE(scored, 30 * 16);
}

TEST(Ffn, TakesATreeAsItsGateAndAnyScheduleInAnyOrder) {
  const Network network(DType::f32, 20, 200);
  const TestMatrix x = TestMatrix(23, 20).randomize(9);
  ShuffledExecutor executor(5);
  for (const char* name : {"data_parallel", "stream_k", "split_k", "single_core_split_k"}) {
    const TestMatrix out(23, 20);
    const PlainFfn ffn({.context = {&executor}, .choice = {name, {{6, 32}}, 5}});
    ASSERT_OK(ffn.run(x.array(), weights_of(network), out.array(), reglu));
    EXPECT_TRUE(network.gives(out, x)) << name;
  }
}

TEST(Ffn, WithAScheduleOfItsOwnItIsBatchInvariantOrRefuses) {
  const Network network(DType::f32, 16, 4096);
  const TestMatrix x = TestMatrix(140, 16).randomize(1);
  const TestMatrix together(140, 16);
  const TestMatrix alone(1, 16);
  const FeedForwardSettings settings{{.batch_invariant = true}, {.workers = 2}};
  const PlainFfn::with<schedule::SplitK<AnySwizzle, 2>> halves(settings);
  const AnyArray first = x.slice({0, 1}, {0, 16}).array();
  ASSERT_OK(halves.run(x.array(), weights_of(network), together.array(), reglu));
  ASSERT_OK(halves.run(first, weights_of(network), alone.array(), reglu));
  EXPECT_TRUE(matches(alone, [&](Index, Index column) { return Expected{together(0, column)}; }));
  EXPECT_TRUE(fails_with(PlainFfn::with<schedule::StreamK<>>(settings).run(
                             first, weights_of(network), alone.array(), reglu),
                         "batch-invariant mode forbids"));
}

TEST(Ffn, ItsWorkspaceDoesNotGrowWithTheTokens) {
  const Network network(DType::f32, 16, 8192);
  const auto bytes = [&](Index tokens) {
    const GuardedMemory memory(2 * tokens * 16 * bytes_of<f32>);
    const auto both = row_major(memory.data<f32>(), 2 * tokens, 16);
    return *PlainFfn({.choice = {.workers = 2}})
                .workspace_size(both.slice_rows({0, tokens}), weights_of(network),
                                both.slice_rows({tokens, tokens}), reglu);
  };
  EXPECT_EQ(bytes(528 << 10), bytes(528 << 3));
  EXPECT_LT(bytes(1000001), 16 << 20);
}

class Mixture : public ::testing::Test {
 protected:
  static constexpr Index tokens = 30;

  Status run(Executor& executor, const TestMatrix& out, const auto& gate) const {
    std::vector<Index> ids;
    for (Index token = 0; token < tokens; ++token) ids.insert(ids.end(), {0, 1 + token % 2});
    const f32 half = 0.5F;
    const Experts experts{3,
                          [&](Index expert) { return weights_of(detail::nth(networks_, expert)); }};
    return PlainMoe({.context = {&executor}, .choice = {.tile = {{4, 32}}, .workers = 4}})
        .run(x_.array(), experts,
             {row_major(ids.data(), tokens, 2), array(&half, {tokens, 2}, {0, 0})}, out.array(),
             gate);
  }

  std::array<Network, 3> networks_{
      {{DType::f32, 12, 100, 1}, {DType::f32, 12, 100, 4}, {DType::f32, 12, 100, 7}}};
  TestMatrix x_ = TestMatrix(tokens, 12).randomize(10);
};

TEST_F(Mixture, HasTheSameBitsOnThreadsAndOneTaskAfterAnother) {
  ThreadPool pool(4);
  ShuffledExecutor shuffled(4);
  const TestMatrix first(tokens, 12);
  const TestMatrix second(tokens, 12);
  ASSERT_OK(run(pool, first, reglu));
  ASSERT_OK(run(shuffled, second, reglu));
  EXPECT_TRUE(matches(first, [&](Index token, Index column) {
    const Expected x = detail::nth(networks_[0].of(x_, token), column);
    const Expected y = detail::nth(detail::nth(networks_, 1 + token % 2).of(x_, token), column);
    return Expected{(x.value + y.value) / 2, (x.tolerance + y.tolerance) / 2};
  }));
  EXPECT_TRUE(
      matches(second, [&](Index token, Index column) { return Expected{first(token, column)}; }));
}

TEST_F(Mixture, AGateThatThrowsLeavesNobodyWaiting) {
  ThreadPool pool(4);
  std::atomic<int> calls{0};
  const auto failing = map(acc, acc2, [&](const auto& gate, const auto& /*up*/) {
    if (++calls == 50) throw std::runtime_error("gate");
    return gate;
  });
  EXPECT_THROW(static_cast<void>(run(pool, TestMatrix(tokens, 12), failing)), std::runtime_error);
}

struct Doubling {
  static Status check(const AnyArray& /*a*/, const AnyArray& /*out*/) { return {}; }

  template <class Target>
  static void apply(const tile::InputRow& from, const tile::OutputRow& to) {
    std::array<f32, 20> row{};
    from.read<Target>({0, from.size()}, row.data(), 2);
    to.write<Target>({0, from.size()}, row.data());
  }
};

TEST(Prologue, AUsersOwnIsInThePlansWorkspaceAndIsRefusedAlongK) {
  const TestMatrix a = TestMatrix(9, 20, DType::f32, Form::scattered).randomize(1);
  const TestMatrix doubled =
      TestMatrix(9, 20).fill([&](Index i, Index k) { return 2 * static_cast<f32>(a(i, k)); });
  const TestMatrix b = TestMatrix(20, 7).randomize(2);
  const TestMatrix out(9, 7);
  const Doubling doubling;
  const auto left = with_prologue(a.matrix(), doubling);
  const Gemm<f32, f32, f32>::with<Portable> gemm;
  const GemmPlan plan = *gemm.plan(left, b.matrix(), out.matrix());
  const GuardedMemory workspace(plan.workspace_bytes());
  ASSERT_OK(gemm.execute(plan, left, b.matrix(), out.matrix(), acc,
                         {workspace.data(), static_cast<std::size_t>(plan.workspace_bytes())}));
  EXPECT_TRUE(is_product(out, doubled, b));

  const std::array<Index, 1> ends{20};
  EXPECT_TRUE(
      fails_with(GroupedGemm<f32, f32, f32>::with<Portable>().run(
                     left, b.matrix(), array(out.matrix().data(), {1, 9, 7}), DepthGroups{ends}),
                 "a has a prologue"));
}

}  // namespace
}  // namespace tilewright::test
