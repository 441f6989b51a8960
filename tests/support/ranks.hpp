#pragma once

#include <thread>

#include "support/matrix.hpp"
#include "tilewright/comm/join.hpp"

namespace tilewright::test {

/// Calls `function(team)` on a thread for each rank, which then leaves the team.
inline void on_ranks(Index size, const comm::TeamOptions& options,
                     const std::function<void(comm::Team&)>& function) {
  auto teams = comm::teams_of_threads(size, options);
  ASSERT_OK(teams.status());
  std::vector<std::jthread> threads;
  for (comm::Team& team : *teams)
    threads.emplace_back([&function, own = std::move(team)]() mutable {
      comm::Team leaving = std::move(own);
      function(leaving);
    });
}

inline constexpr Index ring_words = 20000;
inline constexpr Index ring_bytes = 3 * ring_words * bytes_of<Index>;

/// Puts to the next rank and gets from the one before, in messages of many sizes. The team must
/// have `ring_bytes` to spare.
inline void pass_round_a_ring(comm::Team& team) {
  const comm::SymmetricMemory transport = team.symmetric();
  auto* const words = reinterpret_cast<Index*>(transport.of(team.rank()));
  const int next = (team.rank() + 1) % team.size();
  const int previous = (team.rank() + team.size() - 1) % team.size();
  for (Index round = 1; round <= 200; ++round) {
    const Index count = round % 10 == 0 ? round * 100 : round;
    const Range sent{0, count * bytes_of<Index>};
    std::fill_n(words, count, round * 100 + team.rank());
    ASSERT_OK(transport.put(next, sent, ring_bytes / 3, {0, round}));
    ASSERT_OK(transport.wait({previous, 1}, {0, round}));
    ASSERT_OK(transport.get(previous, sent, 2 * ring_bytes / 3));
    for (const Index* came : {words + ring_words, words + 2 * ring_words})
      ASSERT_EQ(std::count(came, came + count, round * 100 + previous), count);
    ASSERT_OK(transport.signal(previous, {1, round}));
    ASSERT_OK(transport.wait({next, 1}, {1, round}));
  }
  ASSERT_OK(team.barrier());
}

}  // namespace tilewright::test
