#pragma once

#include "kernels.hpp"
#include "tilewright/moe/expert_rows.hpp"

namespace tilewright::ops::aicore::detail {

/// The experts of a MoE as a chip holds them, or an FFN as one expert.
struct Network {
  std::vector<ChipWeights> first{};   ///< The gates, or the up layers if there are none.
  std::vector<ChipWeights> second{};  ///< The up layers, if there are gates.
  std::vector<ChipWeights> down{};
  Formula activation{};
  Formula after_down{};  ///< It adds each expert's bias.
  Formula last{};        ///< It is applied to the output.
  const Norm* norm = nullptr;
  ActivationFormat activations = ActivationFormat::automatic;

  /// Converts a MoE's arguments. It borrows them.
  static Network of(const MoeWeights& weights, const FfnOptions& options, const Settings& settings);

  /// Makes a network with SiLU that is only timed.
  static Network placeholder(Placeholders& arrays, const FfnProblem& problem,
                             const Settings& settings);
};

/// A MoE's routes, sorted by expert.
struct SortedRoutes {
  tilewright::detail::ExpertRows rows;
  Index choices;
  AnyArray weights;           ///< [tokens, choices]
  std::vector<Index> counts;  ///< For each expert.
  Index size = 0;             ///< The routes that name an expert.

  SortedRoutes(const Matrix<const Index>& ids, const AnyArray& own_weights, Index experts);

  /// Sends tokens to the experts in turn, from `first` on.
  static SortedRoutes even(Placeholders& arrays, Index tokens, Routing routing, Index first = 0);

  std::span<const Index> tokens() const {
    return rows.tokens().first(static_cast<std::size_t>(size));
  }

  /// Makes the array for each route's result. It has one more row, of zeros, for the others.
  AnyOutput allocate_results(Kernel& kernel, DType dtype, Index columns, Index card) const;

  /// Adds up each token's weighted results, and writes the sums through `last`.
  void combine(Kernel& kernel, const AnyArray& results, const AnyOutput& out, const Formula& last,
               Index card) const;
};

}  // namespace tilewright::ops::aicore::detail
