#include "support/ranks.hpp"

namespace tilewright::test {
namespace {

using namespace std::chrono_literals;

TEST(Transport, PutsGetsSignalsAndWaits) {
  for (const Index ranks : {1, 2, 5})
    on_ranks(ranks, {.spare_bytes = ring_bytes}, pass_round_a_ring);
}

TEST(Transport, RefusesWhatIsOutOfRange) {
  on_ranks(2, {.spare_bytes = 64}, [](comm::Team& team) {
    const comm::SymmetricMemory transport = team.symmetric();
    EXPECT_TRUE(fails_with(transport.signal(2, {0, 1}), "the peer is 2"));
    EXPECT_TRUE(fails_with(transport.wait({0, 3}, {0, 1}), "the peer is 2"));
    EXPECT_TRUE(fails_with(transport.signal(0, {8, 1}), "the flag is 8"));
    EXPECT_TRUE(fails_with(transport.put(0, {0, 8}, 57, {0, 1}), "must lie within"));
    EXPECT_TRUE(fails_with(transport.get(0, {-1, 8}, 0), "must lie within"));
    EXPECT_OK(team.barrier());
  });
}

/// In an operator, a rank's own receiving keeps its sending from running far ahead. Here only the
/// channel's flags do.
TEST(Channel, ASenderThatRunsAheadOverwritesNothingUnread) {
  constexpr Index rounds = 10 * comm::detail::Channel::stages;
  on_ranks(2, {.stage_bytes = 1}, [](comm::Team& team) {
    comm::detail::Channel& channel = comm::detail::TeamAccess::state(team).channels[0];
    std::jthread sender([&] {
      for (Index round = 0; round < rounds; ++round) {
        const Result<std::byte*> stage = channel.claim();
        ASSERT_OK(stage.status());
        write_element(reinterpret_cast<f32*>(*stage), static_cast<f32>(round));
        ASSERT_OK(channel.publish([](int) { return Range{0, bytes_of<f32>}; }));
      }
    });
    for (Index round = 0; round < rounds; ++round) {
      ASSERT_OK(channel.await());
      std::this_thread::sleep_for(100us);
      EXPECT_EQ(read_element(reinterpret_cast<f32*>(channel.message_from(1 - team.rank()))), round);
      ASSERT_OK(channel.release());
    }
    sender.join();
    ASSERT_OK(team.barrier());
  });
}

TEST(Team, ABarrierOrdersPlainMemory) {
  std::array<int, 4> rounds{};
  on_ranks(4, {}, [&](comm::Team& team) {
    for (int round = 1; round <= 500; ++round) {
      rounds.at(static_cast<std::size_t>(team.rank())) = round;
      ASSERT_OK(team.barrier());
      ASSERT_EQ(std::ranges::count(rounds, round), 4);
      ASSERT_OK(team.barrier());
    }
  });
}

TEST(Team, NamesARankThatLeavesOrIsLate) {
  on_ranks(3, {}, [](comm::Team& team) {
    if (team.rank() == 1) return;
    EXPECT_TRUE(fails_with(team.barrier(), "rank 1 left", StatusCode::comm_error));
  });
  auto teams = comm::teams_of_threads(3, {.wait_limits = {50ms}});
  EXPECT_TRUE(fails_with(teams->front().barrier(), "ranks 1 and 2 did not answer within 0.05 s",
                         StatusCode::comm_error));
}

TEST(Team, GoesOnAfterRefusals) {
  on_ranks(3, {}, [](comm::Team& team) {
    for (int round = 0; round < 50; ++round) {
      if (team.rank() == round / 10 % 3) {
        EXPECT_TRUE(fails_with(team.refuse(invalid_value("no")), "no"));
      } else {
        EXPECT_TRUE(
            fails_with(team.barrier(), "refused its arguments: no", StatusCode::comm_error));
      }
    }
    EXPECT_OK(team.barrier());
  });
}

}  // namespace
}  // namespace tilewright::test
