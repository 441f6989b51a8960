// Graphs of several calls. every_operator_test.cpp replays each operator alone.

#include "tilewright/device/graph.hpp"

#include <thread>

#include "support/allocations.hpp"
#include "support/executors.hpp"
#include "tilewright/device/launch.hpp"
#include "tilewright/ops/explain.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/layer.hpp"
#include "tilewright/ops/norm.hpp"

namespace tilewright::test {
namespace {

/// Two decoder layers, which decode one token for each of two sequences.
class TwoLayers {
 public:
  static constexpr Index head_size = 64;
  static constexpr Index tokens = 2;

  std::array<Index, tokens> positions{};
  std::array<Index, tokens> slots{};
  std::array<Index, tokens> lengths{};
  std::array<Index, 2 * tokens> table{3, 0, 1, 2};
  Index top_k = 2;
  TestMatrix x;

  TwoLayers(Index hidden, Index inner, bool has_experts)
      : x(tokens, hidden),
        heads_(hidden / head_size),
        qkv_(weights(2 * hidden, hidden)),
        output_(weights(hidden, hidden)),
        gate_(weights(inner, hidden)),
        up_(weights(inner, hidden)),
        down_(weights(hidden, inner)),
        router_(weights(4, hidden)),
        has_experts_(has_experts) {
    x.randomize(0);
    rotations_.randomize(1);
    for (int layer = 0; layer < 2; ++layer)
      caches_.push_back(*ops::PagedKVCache::allocate({4, 16, heads_ / 2, head_size}));
    go_to(0);
  }

  /// The second sequence begins with a cache of five zero tokens.
  void go_to(Index step) {
    for (std::size_t i = 0; i < tokens; ++i) {
      positions[i] = step + (i == 1 ? 5 : 0);
      lengths[i] = positions[i] + 1;
      slots[i] = table[2 * i + (positions[i] < 16 ? 0 : 1)] * 16 + positions[i] % 16;
    }
    x.randomize(static_cast<unsigned>(step));
  }

  Status run(Executor* executor) const {
    const std::array qkv{ops::Projection{qkv_}};
    const std::vector<ops::LinearWeights> gates{gate_, up_, gate_, up_};
    const std::vector<ops::LinearWeights> ups{up_, gate_, gate_, up_};
    const std::vector<ops::LinearWeights> downs(4, down_);
    ops::Layer layer{{Norm{}},
                     ops::SelfAttention{qkv, head_size, Norm{}, Norm{}},
                     {output_},
                     {Norm{}},
                     ops::DenseFfn{{up_}, {down_}, ops::Projection{gate_}}};
    if (has_experts_) layer.ffn = ops::RoutedFfn{{router_}, top_k, {gates, downs, ups}};
    const ops::LayerStep step{
        ops::Rope{positions, rotations_.array()},
        slots,
        attention::Paged{row_major(table.data(), tokens, 2), lengths, starts_},
        {.causal = true, .context = {executor}}};
    for (const ops::PagedKVCache& cache : caches_)
      TILEWRIGHT_TRY(
          ops::transformer_layer(x.array(), layer, ops::KVCache(cache), step, x.array()));
    return {};
  }

  std::vector<std::byte> cache_bytes() const {
    std::vector<std::byte> bytes;
    for (const ops::PagedKVCache& cache : caches_)
      bytes.insert(bytes.end(), cache.memory->data(), cache.memory->data() + cache.bytes());
    return bytes;
  }

  /// What a step reads, if its tokens use every expert.
  double weight_bytes() const {
    return 2 * detail::real(qkv_.bytes() + output_.bytes() + (has_experts_ ? 12 : 3) * up_.bytes());
  }

 private:
  /// Large ones repeat one row, as only their plans are of interest.
  ops::Weights weights(Index n, Index k) {
    const Form form = n * k > Index{1} << 20 ? Form::one_row : Form::rows;
    return *ops::quantize(TestMatrix(n, k, DType::f32, form).randomize(++seed_).array(), "q4_0");
  }

  unsigned seed_ = 0;
  Index heads_;
  ops::Weights qkv_, output_, gate_, up_, down_, router_;
  bool has_experts_;
  TestMatrix rotations_{32, head_size};
  std::array<Index, tokens + 1> starts_{0, 1, 2};
  std::vector<ops::PagedKVCache> caches_;
};

TEST(Graph, DecodesWithTheBitsOfSingleCallsOnAnyExecutor) {
  ThreadPool one(1);
  ThreadPool three(3);
  ShuffledExecutor many(64);
  for (Executor* const executor : std::array<Executor*, 3>{&one, &three, &many}) {
    for (const bool has_experts : {false, true}) {
      TwoLayers direct(256, 512, has_experts);
      TwoLayers recorded(256, 512, has_experts);
      Graph graph({executor});
      ASSERT_OK(graph.record([&] { return recorded.run(executor); }));
      EXPECT_EQ(graph.counts()->launches, 1);
      for (Index step = 0; step < 24; ++step) {
        direct.go_to(step);
        recorded.go_to(step);
        ASSERT_OK(direct.run(executor));
        ASSERT_OK(graph.replay());
        ASSERT_TRUE(
            matches(recorded.x, [&](Index i, Index j) { return Expected{direct.x(i, j)}; }));
      }
      EXPECT_EQ(recorded.cache_bytes(), direct.cache_bytes());
    }
  }
}

TEST(Graph, NothingIsAllocatedWithinItsLaunch) {
  for (const bool has_experts : {false, true}) {
    TwoLayers model(256, 512, has_experts);
    std::array<Index, 2> counts{0, -1};
    Graph graph;
    const auto count_into = [&](Index& count) {
      graph.add_task(GraphArrays().write(model.x.array()), [&count] {
        count = allocations_so_far();
        return Status();
      });
    };
    ASSERT_OK(graph.record([&] {
      count_into(counts[0]);
      TILEWRIGHT_TRY(model.run(nullptr));
      count_into(counts[1]);
      return Status();
    }));
    ASSERT_OK(graph.replay());
    EXPECT_EQ(counts[0], counts[1]);
  }
}

TEST(Graph, AnIndexOutOfRangeLeavesTheCachesAsTheyWere) {
  TwoLayers model(256, 512, false);
  Graph graph;
  ASSERT_OK(graph.record([&] { return model.run(nullptr); }));
  ASSERT_OK(graph.replay());
  model.go_to(1);
  const std::vector<std::byte> before = model.cache_bytes();
  const auto expect_refusal = [&](Index& index, Index wrong, std::string_view name) {
    const Index right = std::exchange(index, wrong);
    EXPECT_TRUE(fails_with(graph.replay(), name));
    EXPECT_EQ(model.cache_bytes(), before);
    index = right;
  };
  expect_refusal(model.positions[1], 32, "positions");
  expect_refusal(model.slots[1], 64, "slot");
  expect_refusal(model.lengths[1], 33, "seq_lens");
  expect_refusal(model.table[2], 4, "block_table");
  ASSERT_OK(graph.replay());
  EXPECT_NE(model.cache_bytes(), before);
}

TEST(Graph, SpreadsAStepEvenlyOverManyWorkers) {
  for (const bool has_experts : {false, true}) {
    TwoLayers model(4096, has_experts ? 3072 : 12288, has_experts);
    for (const int workers : {64, 192}) {
      ShuffledExecutor executor(workers);
      Graph graph({&executor});
      ASSERT_OK(graph.record([&] { return model.run(&executor); }));
      const GraphCounts counts = *graph.counts();
      SCOPED_TRACE(::testing::Message() << workers << " workers, experts: " << has_experts);
      EXPECT_EQ(counts.launches, 1);
      // Two tokens of 64 heads are enough for the rows' work to be shared too.
      EXPECT_LE(counts.synchronizations, 2 * (has_experts ? 12 : 10));
      EXPECT_GT(counts.balance, 0.7);
      // No weight is read twice.
      EXPECT_NEAR(counts.node_bytes(1)[0] / model.weight_bytes(), 1, 0.01);
      for (const double bytes : counts.node_bytes(4))
        EXPECT_NEAR(bytes / model.weight_bytes(), 0.25, 0.01);
    }
  }
}

TEST(Graph, ASliceOfAWeightIsReadOnTheNodeThatPackedIt) {
  /// Runs the tasks in turn, and tells on which of four nodes each would be.
  struct Nodes final : Executor {
    Index node = 0;
    int concurrency() const override { return 192; }
    void run(int count, TaskRef task) override {
      for (int thread = 0; thread < 192; ++thread) {
        node = thread / 48;
        const Range own = tasks_of(thread, 192, count);
        for (Index i = own.begin; i < own.end(); ++i) task(static_cast<int>(i));
      }
    }
  } nodes;
  for (const Index rows : {768, 4096}) {
    std::vector<Index> packed(static_cast<std::size_t>(rows));
    std::vector<Index> read = packed;
    const auto mark = [&](std::vector<Index>& owners, Range own) {
      std::fill_n(owners.begin() + own.begin, own.size, nodes.node);
    };
    ASSERT_OK(detail::fill_weights(
        {&nodes}, rows, 16, rows * 1152, [&](Range own) { mark(packed, own); }, 4));
    const Result<ops::Explanation> plan =
        ops::explain({{1, rows, 2048}, DType::f32, DType::f32, block::Storage::panels, "q4_0"},
                     {.context = {&nodes}});
    ASSERT_OK(plan.status());
    nodes.run(static_cast<int>(std::ssize(plan->work)), [&](int worker) {
      const Index width = plan->plan.choice().block->n;
      for (const auto& own : detail::nth(plan->work, worker))
        mark(read, Range{0, rows}.part(own.item.column * width, width));
    });
    // A node's part may begin a slice earlier or later, if the nodes do not divide the workers.
    Index alike = 0;
    for (std::size_t row = 0; row < read.size(); ++row) alike += read[row] == packed[row] ? 1 : 0;
    EXPECT_GE(alike, rows * 9 / 10);
  }
}

TEST(Graph, ChecksIndicesFirstEvenAfterAProgramWithUnknownArrays) {
  TwoLayers model(256, 512, false);
  const TestMatrix marks(1, 8);
  const auto body = [&](auto& worker, const Item& /*item*/) {
    worker.store(view(marks.array()), 1.0F);
  };
  Graph graph;
  ASSERT_OK(graph.record([&] {
    TILEWRIGHT_TRY(record<Targets<arch::Portable>>(graph, Tiling{}, body));
    return model.run(nullptr);
  }));
  model.slots[1] = 64;
  EXPECT_TRUE(fails_with(graph.replay(), "slot"));
  EXPECT_EQ(marks.written(), 0);
  model.go_to(0);
  ASSERT_OK(graph.replay());
  EXPECT_EQ(marks.written(), 8);
}

TEST(Graph, ALayerThatIsRefusedHalfWayLeavesNothing) {
  TwoLayers model(256, 512, true);
  model.top_k = 5;
  Graph graph;
  ASSERT_OK(graph.begin());
  EXPECT_TRUE(fails_with(model.run(nullptr), "top_k"));
  ASSERT_OK(graph.end());
  EXPECT_EQ(graph.counts()->launches, 0);
}

TEST(Graph, CallsThatShareNoArrayDoNotWaitForEachOther) {
  ThreadPool pool(2);
  const TestMatrix x = TestMatrix(64, 1024).randomize(1);
  const TestMatrix first(64, 1024);
  const TestMatrix second(64, 1024);
  const auto waits = [&](const TestMatrix& input) {
    Graph graph({&pool});
    EXPECT_OK(graph.record([&] {
      TILEWRIGHT_TRY(ops::normalize(x.array(), {}, first.array(), {}, {&pool}));
      return ops::normalize(input.array(), {}, second.array(), {}, {&pool});
    }));
    return graph.counts()->synchronizations;
  };
  EXPECT_EQ(waits(x), 0);
  EXPECT_EQ(waits(first), 1);
}

TEST(Graph, AFailedRecordingLeavesTheEarlierCalls) {
  const TestMatrix x = TestMatrix(2, 8).randomize(1);
  const TestMatrix kept(2, 8);
  const TestMatrix dropped(2, 8);
  Graph graph;
  ASSERT_OK(graph.record([&] { return ops::normalize(x.array(), {}, kept.array()); }));
  EXPECT_TRUE(fails_with(graph.record([&] {
    TILEWRIGHT_TRY(ops::normalize(x.array(), {}, dropped.array()));
    EXPECT_TRUE(fails_with(graph.replay(), "one call at a time"));
    EXPECT_TRUE(fails_with(Graph().begin(), "already recording"));
    return ops::pack(x.array()).status();
  }),
                         "cannot record"));
  ASSERT_OK(graph.replay());
  EXPECT_EQ(kept.written(), 16);
  EXPECT_EQ(dropped.written(), 0);
}

TEST(Graph, GoesOnAfterAnErrorWithinItsLaunch) {
  ThreadPool pool(3);
  TestMatrix keys = TestMatrix(64, 1024).randomize(1);
  const TestMatrix normed(64, 1024);
  bool fails = true;
  Graph graph({&pool});
  ASSERT_OK(graph.record([&] {
    graph.add_task(GraphArrays().write(keys.array()),
                   [&] { return fails ? invalid_value("as planned") : Status(); });
    return ops::normalize(keys.array(), {}, normed.array(), {}, {&pool});
  }));
  EXPECT_TRUE(fails_with(graph.replay(), "as planned"));
  EXPECT_EQ(normed.written(), 0);
  fails = false;
  ASSERT_OK(graph.replay());
  EXPECT_EQ(normed.written(), 64 * 1024);
}

TEST(ArrivalTree, EndsWithTheLastOfManyTasksInEachRound) {
  for (const Index tasks : {1, 8, 9, 64, 65, 192}) {
    std::vector<detail::Counter> counters(std::size_t(detail::ArrivalTree::counters_for(tasks)));
    const detail::ArrivalTree tree(counters.data(), tasks);
    for (Index round = 1; round <= 2; ++round) {
      for (Index task = 0; task < tasks; ++task) {
        ASSERT_FALSE(tree.has_ended(round));
        tree.arrive(task * 7 % tasks);
      }
      EXPECT_TRUE(tree.has_ended(round));
    }
    for (const detail::Counter& counter : counters)
      EXPECT_LE(counter.value, 2 * detail::ArrivalTree::fan_in);
  }
}

TEST(ShareQueue, OthersTakeOverFromASlowWorkerAndEachShareRunsOnce) {
  using namespace kernel::detail;
  const Deal deal{1000, 192, Dealing::in_ranges};
  std::vector<Index> counters(std::size_t(ShareQueue::bytes(deal) / bytes_of<Index>));
  std::vector<ShareQueue> queues;
  std::vector<int> owners(1000, -1);
  for (int worker = 0; worker < deal.workers; ++worker) {
    queues.emplace_back(deal, worker, reinterpret_cast<std::byte*>(counters.data()));
    detail::nth(owners, queues.back().first()) = worker;
  }
  for (int turn = 0; turn < 20; ++turn) {
    for (int worker = 1; worker < deal.workers; ++worker) {  // The first is busy all the while.
      const Index share = detail::nth(queues, worker).claim();
      if (share == ShareQueue::none) continue;
      EXPECT_EQ(std::exchange(detail::nth(owners, share), worker), -1);
    }
  }
  EXPECT_EQ(queues[0].claim(), ShareQueue::none);
  EXPECT_EQ(std::ranges::count(owners, -1), 0);
  EXPECT_EQ(std::ranges::count(counters, 0), std::ssize(counters));
}

}  // namespace
}  // namespace tilewright::test
