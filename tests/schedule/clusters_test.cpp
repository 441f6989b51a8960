#include "tilewright/dist/clusters.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace tilewright::dist::detail {
namespace {

/// Returns the tensor's row for each row of the message between this rank and `peer`.
std::vector<Index> rows_in_message(const Cluster& cluster, int peer) {
  std::vector<Index> rows;
  for (const Run& run : cluster.runs) {
    if (run.peer != peer) continue;
    EXPECT_EQ(run.in_message, std::ssize(rows));
    for (Index row = run.rows.begin; row < run.rows.end(); ++row) rows.push_back(row);
  }
  return rows;
}

/// Maps each (home, row at the home) to the (site, row at the site) that the clusters pair it with.
using Pairs = std::multimap<std::pair<int, Index>, std::pair<int, Index>>;

Pairs paired_by(const Clusters& clusters, int ranks, const ClusterSize& cut) {
  Pairs pairs;
  for (Index number = 0; number < clusters.count(); number += clusters.bands()) {
    for (int way = 0; way < ranks * ranks; ++way) {
      const int home = way / ranks;
      const int site = way % ranks;
      const std::vector<Index> from = rows_in_message(clusters.at_home(number, home), site);
      const std::vector<Index> to = rows_in_message(clusters.at_site(number, site), home);
      EXPECT_EQ(from.size(), to.size());
      EXPECT_LE(std::ssize(from), cut.height);
      for (std::size_t i = 0; i < from.size(); ++i)
        pairs.insert({{home, from[i]}, {site, to.at(i)}});
    }
  }
  return pairs;
}

TEST(Clusters, TheTwoRemappersPairEachRowOnceInBoundedMessages) {
  std::mt19937 random(1);  // NOLINT(*-msc32-c,*-msc51-cpp)
  const auto below = [&](unsigned limit) { return static_cast<Index>(random() % limit); };
  for (int trial = 0; trial < 300; ++trial) {
    const auto ranks = static_cast<int>(1 + below(5));
    const Index groups = 1 + below(3);
    Census census;
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<Index> counts(static_cast<std::size_t>(ranks * groups));
      std::ranges::generate(counts, [&] { return below(3) * below(12); });
      census.add(0, groups, counts);
    }
    Pairs expected;
    for (int site = 0; site < ranks; ++site) {
      for (Index way = 0, held = 0; way < groups * ranks; ++way) {
        const auto home = static_cast<int>(way % ranks);
        const Range rows = census.counted(home, site * groups + way / ranks);
        for (Index row = rows.begin; row < rows.end(); ++row)
          expected.insert({{home, row}, {site, held++}});
      }
    }
    const Traffic traffic(
        census, [&](Way way) { return AllToAllV::rows(census, way); }, 1);
    const ClusterSize cut{1 + below(20), 64};
    ASSERT_EQ(paired_by(Clusters(traffic, 100, cut), ranks, cut), expected) << "trial " << trial;
  }
}

}  // namespace
}  // namespace tilewright::dist::detail
