#pragma once

#include "exchange.hpp"
#include "network.hpp"
#include "tilewright/ops/aicore_dist.hpp"

namespace tilewright::ops::aicore::detail {

/// One rank's arguments as its card holds them.
struct Card {
  AnyArray x;
  std::vector<ChipWeights> weights{};
  std::vector<Index> counts{};
  Formula at_site{};
  Formula at_home{};
  AnyOutput out{};

  // A MoE has these in place of the weights and the formulas.
  std::optional<Network> network{};
  std::optional<SortedRoutes> routes{};
};

/// The cards of one distributed operator.
struct Team {
  Collective collective;
  std::vector<Card> cards{};

  /// Returns the shape of each rank's output. It needs no `out`.
  std::vector<ArrayLayout> shapes() const;

  /// Runs the operator, and its two halves alone.
  Result<Run> run(const Settings& settings) const;
};

}  // namespace tilewright::ops::aicore::detail
