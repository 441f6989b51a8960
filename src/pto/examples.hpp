#pragma once

#include <random>

#include "code.hpp"
#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::aicore::pto {

/// Draws the shapes that a kernel's loops are found from. Between them they must take every branch,
/// and no two numbers may agree in all of them by chance. They are the same for every call.
class Draws {
 public:
  Index up_to(Index most) {
    return 1 + static_cast<Index>(random_() % static_cast<std::uint64_t>(most));
  }

  /// Returns an extent of up to `steps`, of which the last is often tiny or whole.
  Index extent(Index step, Index steps) {
    const std::array edges{Index{1}, up_to(fractal_lines), up_to(step), up_to(step), step};
    const Index whole = (up_to(steps) - 1) * step;
    return whole + nth(edges, up_to(std::ssize(edges)) - 1);
  }

 private:
  std::mt19937_64 random_{1};  // NOLINT(cert-msc*)
};

inline std::vector<Sizes> example_sizes(GemmShape tile, std::optional<Index> deepest) {
  constexpr Index count = 180;
  constexpr Index most_steps = 96;  // Of all the blocks together.
  constexpr Index aligned = 512;
  Draws draws;
  const auto up_to = [&](Index most) { return draws.up_to(most); };
  const std::array steps{tile.m, tile.n, tile.k};
  std::vector<Sizes> all;
  for (Index i = 0; i < count; ++i) {
    // The axes take turns to be the first, which may be the longest.
    std::array<Index, 3> extents{};
    for (Index turn = 0, room = most_steps; turn < 3; ++turn) {
      const Index step = nth(steps, (i + turn) % 3);
      const Index most = std::min<Index>(room, turn == 0 && i % 4 == 0 ? 40 : 5);
      Index& extent = nth(extents, (i + turn) % 3) = draws.extent(step, most);
      // Padding passes over aligned rows, and cuts long ones.
      if (turn == 0 && i % 10 == 1) extent = aligned * up_to(2);
      if (turn == 0 && i % 10 == 7) extent += 2 * aligned;
      room = std::max<Index>(room / ceil_div(extent, step), 2);
    }
    auto [m, n, k] = extents;
    Index cores = up_to(i % 7 < 3 ? 2 : 8);
    if (i % 9 == 4) {  // Some schedules split only a deep product with few blocks.
      std::tie(m, n, k) = std::tuple(up_to(2 * tile.m), up_to(2 * tile.n),
                                     (8 + up_to(24)) * tile.k - up_to(tile.k));
      cores = 2 + up_to(6);
    }
    if (i % 18 == 8) {  // Some give a core a second run of blocks only if there are very many.
      std::tie(m, n, k) = std::tuple(
          up_to(fractal_lines), (33 + up_to(40)) * tile.n - up_to(tile.n), tile.k + up_to(tile.k));
      cores = 1;
    }
    all.push_back(
        {{m, n, deepest && k > *deepest ? up_to(*deepest) : k}, i % 11 == 0 ? 2 : 1, cores});
  }
  return all;
}

}  // namespace tilewright::aicore::pto
