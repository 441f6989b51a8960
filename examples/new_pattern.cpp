// AllGather→Matmul, and its all-to-all variant. docs/new_pattern.md walks through it.
//
//   g++ -std=c++20 -O2 -Iinclude examples/new_pattern.cpp -o new_pattern && ./new_pattern

#include <cstdio>
#include <future>
#include <vector>

#include "tilewright/distributed.hpp"

/// Each rank deals its rows evenly to all the ranks.
struct AllToAll {
  static constexpr std::string_view name = "even_all_to_all";

  static tw::Range rows(const tw::dist::Census& census, tw::dist::Way way) {
    return tw::even_part(census.rows(way.home), census.ranks(), way.site);
  }
};

/// Rank r has the rows 10 r + 1 and 10 r + 2, and the weight r + 1.
template <class Pattern>
std::string multiply(tw::comm::Team& team, tw::Index rows) {
  const auto rank = static_cast<float>(team.rank());
  const std::array x{10 * rank + 1, 10 * rank + 2};
  const float weight = rank + 1;
  std::vector<float> out(static_cast<std::size_t>(rows));

  const tw::dist::GatherGemm<Pattern, tw::f32> gemm;
  const tw::Status status =
      gemm.run(team, tw::row_major(x.data(), 2, 1), tw::row_major(&weight, 1, 1),
               tw::row_major(out.data(), rows, 1));
  std::string text;
  for (const float value : out) text += " " + std::to_string(static_cast<int>(value));
  return status.ok() ? text : status.message();
}

std::string run_rank(tw::comm::Team team) {
  const std::string gathered = multiply<tw::dist::AllGather>(team, 4);
  return "all-gather" + gathered + ", all-to-all" + multiply<AllToAll>(team, 2);
}

int main() {
  auto teams = tw::comm::teams_of_threads(2);  // For processes, tw::comm::team_from_env().
  if (!teams.ok()) return 1;
  auto second = std::async(std::launch::async, run_rank, std::move(teams->back()));
  const std::string first = run_rank(std::move(teams->front()));
  std::printf("rank 0: %s\nrank 1: %s\n", first.c_str(), second.get().c_str());
}
