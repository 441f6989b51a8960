// The ranks in these tests are threads, so that ThreadSanitizer can check them.

#include "tilewright/distributed.hpp"

#include "support/ranks.hpp"

namespace tilewright::test {
namespace {

using Portable = Targets<arch::Portable>;
using dist::Transfer;

constexpr Index n = 130;
constexpr Index k = 24;

/// Calls `function(team, settings)` with small and large clusters, and with 0 to 2 dedicated
/// workers.
void in_every_way(const std::function<void(comm::Team&, const dist::Settings&)>& function) {
  for (const Index ranks : {2, 3}) {
    on_ranks(ranks, {.stage_bytes = 1}, [&](comm::Team& team) {
      ThreadPool pool(2);
      for (int round = 0; round < 12; ++round) {
        Transfer transfer{.comm_workers = (round + team.rank()) % 3};
        if (round % 2 == 0) transfer.cluster = {3 + round, 64};
        std::this_thread::sleep_for(std::chrono::microseconds(300 * ((round + team.rank()) % 4)));
        function(team, {transfer, {.context = {.executor = &pool}}});
      }
    });
  }
}

/// Returns rows of a tensor from row `first` on. The values are small integers, so sums are exact.
TestMatrix counting(Index rows, Index columns, Index first, Index seed) {
  return TestMatrix(rows, columns).fill([=](Index row, Index column) {
    return static_cast<f32>((first + row + 3 * column + seed) % 7);
  });
}

TEST(Distributed, ReductionsAddEveryRanksProduct) {
  in_every_way([](comm::Team& team, const dist::Settings& settings) {
    constexpr Index m = 71;
    const TestMatrix x = counting(m, k, 0, 0);
    const TestMatrix w = counting(n, k, 0, 1);
    const auto rank = static_cast<f32>(team.rank());
    const auto check = [&]<class Pattern>(Pattern, Range rows) {
      const TestMatrix out(rows.size, n);
      const typename dist::GemmScatter<Pattern, f32>::template with<Portable> gemm(settings);
      ASSERT_OK(gemm.run(team, x.array(), w.array(), out.array(), acc + 1.0F, acc * (rank + 1)));
      EXPECT_TRUE(matches(out, [&](Index row, Index column) {
        double sum = 0;
        for (Index i = 0; i < k; ++i) sum += x(rows.begin + row, i) * w(column, i);
        return Expected{sum * team.size() * (team.size() + 1) / 2 + 1};
      }));
    };
    check(dist::AllReduce{}, {0, m});
    check(dist::ReduceScatter{}, even_part(m, team.size(), team.rank()));
  });
}

TEST(Distributed, AGatherMultipliesEveryRanksRows) {
  in_every_way([](comm::Team& team, const dist::Settings& settings) {
    constexpr Index m = 100;
    const Range own = even_part(m, team.size(), team.rank());
    const TestMatrix w = counting(k, n, 0, team.rank());
    const TestMatrix out(m, n);
    const dist::GatherGemm<dist::AllGather, f32>::with<Portable> gemm(settings);
    ASSERT_OK(gemm.run(team, counting(own.size, k, own.begin, 0).array(), w.array().transposed(),
                       out.array()));
    EXPECT_TRUE(is_product(out, counting(m, k, 0, 0), w));
  });
}

TEST(Distributed, ExpertsGiveWhatTheyDoOnOneRank) {
  in_every_way([](comm::Team& team, const dist::Settings& settings) {
    const Index tokens = Index{30} * team.rank();
    const Index experts = Index{2} * team.size();
    const TestMatrix x = counting(tokens, k, 0, team.rank());
    const TestMatrix shares = counting(tokens, 2, 0, 0);
    const TestMatrix layers = counting(experts + k, k, 0, 0);
    std::vector<Index> ids;
    for (Index route = 0; route < 2 * tokens; ++route) ids.push_back(route * route % experts);
    const Routes routes{row_major(ids.data(), tokens, 2), shares.array()};
    const auto from = [&](Index first) {
      return [&, first](Index expert) {
        const WeightView layer = layers.matrix().slice_rows({first + expert, k});
        return FeedForwardWeights{layer, layer};
      };
    };
    const FeedForwardSettings running{settings.gemm.context};
    const TestMatrix whole(tokens, k);
    const TestMatrix out(tokens, k);
    ASSERT_OK(Moe<f32>::with<Portable>(running).run(x.array(), Experts{experts, from(0)}, routes,
                                                    whole.array(), relu(acc)));
    const dist::ExpertParallel<f32>::with<Portable> moe(settings.transfer, running);
    ASSERT_OK(moe.run(team, x.array(), Experts{2, from(Index{2} * team.rank())}, routes,
                      out.array(), relu(acc)));
    EXPECT_TRUE(
        matches(out, [&](Index row, Index column) { return Expected{whole(row, column)}; }));
  });
}

}  // namespace
}  // namespace tilewright::test
