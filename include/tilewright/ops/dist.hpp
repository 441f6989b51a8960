#pragma once

// The collectives, and the ready operators that are fused with them: the compositions of
// tilewright/distributed.hpp, compiled once for every type and format.
//
// Ranks divide a tensor along its first axis, the longer shares first. Sums are made in f32 and in
// the order of the ranks. If the ranks do not agree or one refuses, `out` has not been written.

#include "tilewright/comm/join.hpp"
#include "tilewright/dist/gather.hpp"
#include "tilewright/dist/scatter.hpp"
#include "tilewright/ops/feed_forward.hpp"

namespace tilewright::ops::dist {

using comm::Team;
using tilewright::dist::Arrivals;
using tilewright::dist::Destination;
using tilewright::dist::Normalized;
using tilewright::dist::Outputs;
using tilewright::dist::Payload;
using tilewright::dist::Transfer;

/// The sum of every rank's x, with the same bits on all. `out` has its type, and may be x.
Status all_reduce(Team& team, const AnyArray& x, const AnyOutput& out, const Context& context = {});

/// Gives this rank its share of the sum of every rank's x.
Status reduce_scatter(Team& team, const AnyArray& x, const AnyOutput& out,
                      const Context& context = {});

/// Concatenates every rank's x. Their sizes may differ along the first axis.
Status all_gather(Team& team, const AnyArray& x, const Destination& out,
                  const Context& context = {});

/// Rank r gets the next `counts[r]` rows of x, and `out` has what comes from each rank in turn.
Status all_to_all_v(Team& team, const AnyArray& x, std::span<const Index> counts,
                    const Destination& out, const Context& context = {});

/// What is done with each product's result, as in LinearOptions. In a reduction it is done once, to
/// the sum. With groups it is done by the rank that owns the group, so that `bias` may be [groups,
/// N] and the epilogue's arrays broadcast to [groups, rows, N].
struct Options {
  std::optional<AnyArray> bias{};
  Activation activation = Activation::none;
  std::optional<AnyArray> residual{};  ///< It broadcasts to `out`, and may be that.
  const epilogue::Program* epilogue = nullptr;
  std::optional<LinearWeights> second_w{};
  ActivationFormat activations = ActivationFormat::automatic;
  Transfer transfer{};
  Execution execution{};
};

/// Options for operators that send their results to other ranks. Everything is borrowed.
struct ScatterOptions {
  /// Applied to this rank's own product, before it is sent. With `second_w`, it must combine the
  /// two.
  const epilogue::Program* before = nullptr;

  /// Applied last, on the rank that receives the results.
  const epilogue::Program* after = nullptr;

  std::optional<Normalized> normalized{};
};

/// This rank's share of Σ x × wᵀ, where each rank has a part of K.
Status matmul_reduce_scatter(Team& team, const AnyArray& x, const LinearWeights& w,
                             const AnyOutput& out, const Options& options = {},
                             const ScatterOptions& scatter = {});

/// Gives every rank the whole of Σ x × wᵀ.
Status matmul_all_reduce(Team& team, const AnyArray& x, const LinearWeights& w,
                         const AnyOutput& out, const Options& options = {},
                         const ScatterOptions& scatter = {});

/// all_gather(x) × wᵀ, where each rank has its own part of N.
Status all_gather_matmul(Team& team, const AnyArray& x, const LinearWeights& w,
                         const Destination& out, const Options& options = {});

/// The rows of x are in the order of all the ranks' experts, with `counts` for each. `out` has the
/// products of those that are for this rank's experts, by expert and then by the rank they came
/// from.
Status all_to_all_grouped_matmul(Team& team, const AnyArray& x, const ExpertWeights& w,
                                 std::span<const Index> counts, const Destination& out,
                                 const Options& options = {});

/// The return path of `all_to_all_grouped_matmul`, with the same `counts`. Here x is ordered as
/// that operator's `out`, and `out` as its x.
Status grouped_matmul_all_to_all(Team& team, const AnyArray& x, const ExpertWeights& w,
                                 std::span<const Index> counts, const AnyOutput& out,
                                 const Options& options = {}, const ScatterOptions& scatter = {});

/// Computes `ops::moe` for this rank's tokens. The weights and biases are those of its own experts.
/// The ids number all the ranks' experts, in rank order.
Status moe(Team& team, const AnyArray& x, const MoeWeights& weights,
           const Matrix<const Index>& topk_ids, const AnyArray& topk_weights, const AnyOutput& out,
           const FfnOptions& options = {}, const Transfer& transfer = {});

}  // namespace tilewright::ops::dist
