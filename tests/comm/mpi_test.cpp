// Run this test under mpirun with three ranks.

#include "support/ranks.hpp"

namespace tilewright::test {
namespace {

TEST(Transport, WorksWithinAndBetweenHosts) {
  const Index rank = comm::detail::read_launch()->rank;
  auto team = comm::team_from_env({.spare_bytes = ring_bytes, .host = std::to_string(rank / 2)});
  ASSERT_OK(team.status());
  ASSERT_EQ(team->size(), 3);
  for (int peer = 0; peer < 3; ++peer)
    EXPECT_EQ(team->symmetric().of(peer) != nullptr, peer / 2 == rank / 2);
  pass_round_a_ring(*team);
}

}  // namespace
}  // namespace tilewright::test
