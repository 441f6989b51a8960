#pragma once

#include "tilewright/ops/matmul.hpp"

// Layers that carry a state from token to token. docs/recurrent.md describes them.
//
// Arrays of tokens are [batch, tokens, ...], and may leave out the batch. They are of any floats,
// with any strides. Sums and the state within a call are f32. On an error, nothing has been
// written.

namespace tilewright::ops {

/// What the recurrent operators share. Everything is borrowed.
struct RecurrentOptions {
  /// Each sequence's state before its tokens, by default zeros. It may be the call's `state_out`.
  std::optional<AnyArray> state{};

  /// If it is given, the batch is 1, and sequences lie end to end in it. This is 0, and then each
  /// one's end.
  std::optional<std::span<const Index>> cu_seqlens{};

  /// If it is given, `state` is a pool of any number of states, and sequence i begins with the one
  /// that `state_indices[i]` names. The pool must then be apart from `state_out`.
  std::optional<std::span<const Index>> state_indices{};

  Context context{};
};

struct DeltaRuleInputs {
  AnyArray q, k;     ///< [batch, tokens, key heads, key size]
  AnyArray v;        ///< [batch, tokens, heads, value size]. A key head serves consecutive heads.
  AnyArray g, beta;  ///< [batch, tokens, heads]. g is the decay's logarithm.

  std::optional<f32> scale{};  ///< By default, 1 / √(key size).
  bool qk_l2norm = false;      ///< Whether each q and k is first divided by √(Σ x² + 10⁻⁶).
};

/// For each token:  S = e^g S,  S += beta × k (v - Sᵀ k)ᵀ,  out = scale × Sᵀ q.
///
/// `out` has v's shape, and the states are [sequences, heads, key size, value size].
Status gated_delta_rule(const DeltaRuleInputs& inputs, const AnyOutput& out,
                        const AnyOutput& state_out, const RecurrentOptions& options = {});

struct SsdInputs {
  AnyArray x;     ///< [batch, tokens, heads, size]
  AnyArray dt;    ///< [batch, tokens, heads], after any bias and softplus.
  AnyArray a;     ///< [heads]. dt × a is the decay's logarithm.
  AnyArray b, c;  ///< [batch, tokens, groups, state size]. A group serves consecutive heads.
  std::optional<AnyArray> d{};  ///< [heads] or [heads, size]
};

/// Mamba-2's scan. For each token:  S = e^(dt × a) S + dt × x bᵀ,  out = S c + d × x.
///
/// `out` has x's shape, and the states are [sequences, heads, size, state size].
Status ssd_scan(const SsdInputs& inputs, const AnyOutput& out, const AnyOutput& state_out,
                const RecurrentOptions& options = {});

struct ConvolutionInputs {
  AnyArray x;                      ///< [batch, tokens, channels]
  AnyArray weight;                 ///< [channels, taps]. The last tap meets the newest token.
  std::optional<AnyArray> bias{};  ///< [channels]
  Activation activation = Activation::none;
};

/// Convolves each channel with its own taps, over a token and those before it.
///
/// `out` has x's shape, and may be x. The states are the last inputs, oldest first, as [sequences,
/// channels, n]. n is at least taps - 1.
Status causal_conv1d(const ConvolutionInputs& inputs, const AnyOutput& out,
                     const AnyOutput& state_out, const RecurrentOptions& options = {});

/// The shape of each operator's states, as a contiguous layout. For the convolution it is that of
/// any given state, or else the smallest.
Result<ArrayLayout> state_shape(const DeltaRuleInputs& inputs,
                                const RecurrentOptions& options = {});
Result<ArrayLayout> state_shape(const SsdInputs& inputs, const RecurrentOptions& options = {});
Result<ArrayLayout> state_shape(const ConvolutionInputs& inputs,
                                const RecurrentOptions& options = {});

}  // namespace tilewright::ops
