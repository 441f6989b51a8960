#pragma once

#include "tilewright/ops/matmul.hpp"

// Reductions of a language model's logits, x × wᵀ, which are never stored: the memory that these
// use does not grow with the vocabulary. x is [..., K] and w is [N, K], in any format. On an error,
// nothing has been written.

namespace tilewright::ops {

struct LogitsOptions {
  std::optional<AnyArray> bias{};  ///< [N]

  /// After the bias, a logit becomes softcap × tanh(logit / softcap). 0 stands for none.
  std::optional<f32> softcap{};

  std::optional<Norm> norm{};  ///< Applied to x first.

  /// For quantised weights.
  ActivationFormat activations = ActivationFormat::automatic;

  Context context{};
};

/// out = log Σ exp(logits), for each row. `out` has x's shape without its last axis.
Status linear_logsumexp(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                        const LogitsOptions& options = {});

/// out = log Σ exp(logits) - logits[target], for each row. There is a target for each row of x, in
/// order. A row whose target is `ignore_index` gets 0.
Status linear_cross_entropy(const AnyArray& x, const LinearWeights& w,
                            std::span<const Index> targets, const AnyOutput& out,
                            const LogitsOptions& options = {}, Index ignore_index = -100);

/// The k largest logits of each row, largest first, and their columns. `values` and `indices` are
/// [..., k], and `indices` is of i32. NaN ranks above every number, and of equal logits the earlier
/// comes first. N is at most 2^24.
Status linear_topk(const AnyArray& x, const LinearWeights& w, Index k, const AnyOutput& values,
                   const AnyOutput& indices, const LogitsOptions& options = {});

}  // namespace tilewright::ops
