#pragma once

#include "support/draws.hpp"

namespace tilewright::test {

/// A number near `usual`, or one at which some kind of integer overflows.
inline Index hostile_number(Draws& draws, Index usual) {
  constexpr Index most = std::numeric_limits<Index>::max();
  const auto near = [&](Index centre) {
    return static_cast<Index>(static_cast<std::uint64_t>(centre) +
                              static_cast<std::uint64_t>(draws.up_to(5) - 3));
  };
  const Index power = Index{1} << draws.among(std::array{8, 16, 21, 31, 32, 52, 62});
  return draws.among(std::array{near(usual), near(usual), near(0), draws.up_to(100), near(power),
                                near(-power), near(most), (usual & 255) + (Index{1} << 32)});
}

}  // namespace tilewright::test
