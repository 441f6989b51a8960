#pragma once

#include "tilewright/device/fused_choice.hpp"
#include "tilewright/ops/matmul.hpp"

// The ready FFN and MoE: tw::Ffn and tw::Moe, compiled once for every type and format. On an error,
// nothing has been written.

namespace tilewright::ops {

/// Everything is borrowed. For `moe`, each bias has a row for each expert.
struct FfnOptions {
  /// With a gate, silu gives SwiGLU, gelu GeGLU and relu ReGLU.
  Activation activation = Activation::silu;

  /// Replaces `activation`. Its accumulators 0 and 1 are the gate and up products. Without a gate,
  /// it reads only the up product.
  const epilogue::Program* gate_function = nullptr;

  std::optional<AnyArray> gate_bias{};
  std::optional<AnyArray> up_bias{};
  std::optional<AnyArray> down_bias{};
  std::optional<AnyArray> residual{};  ///< It is added last, and may be `out` itself.
  std::optional<Norm> norm{};          ///< Applied to x first.

  ActivationFormat activations = ActivationFormat::automatic;
  Context context{};
  FusedChoice choice{};
};

struct FfnLayers {
  LinearWeights up;    ///< [intermediate, input]
  LinearWeights down;  ///< [output, intermediate]
  std::optional<LinearWeights> gate{};
};

/// out = down(activation(gate x) × up x), or down(activation(up x)), for an x of [..., input].
Status ffn(const AnyArray& x, const FfnLayers& weights, const AnyOutput& out,
           const FfnOptions& options = {});

/// One matrix for each expert: a plain array of [experts, N, K], or a list. It borrows them.
class ExpertWeights {
 public:
  template <std::convertible_to<AnyArray> Plain>
  ExpertWeights(const Plain& plain) : plain_(plain) {}
  ExpertWeights(std::span<const LinearWeights> list) : list_(list) {}
  ExpertWeights(const std::vector<LinearWeights>& list) : list_(list) {}

  /// Checks that there is at least one expert, and that all have the same shape.
  Status check(std::string_view name) const;

  /// As `check`, but allows no experts.
  Status check_shapes(std::string_view name) const;

  Index count() const { return plain_ ? plain_->layout().extent(2) : std::ssize(list_); }
  LinearWeights operator[](Index expert) const;

 private:
  std::optional<AnyArray> plain_;
  std::span<const LinearWeights> list_;
};

struct MoeWeights {
  /// [experts, 2 × intermediate, input], with the gate first. With `up`, it is the gate alone.
  ExpertWeights gate_up;
  ExpertWeights down;
  std::optional<ExpertWeights> up{};
};

/// out = Σ topk_weights × the FFN of expert topk_ids, where both are [tokens, choices]. An id of -1
/// or of the number of experts is skipped.
Status moe(const AnyArray& x, const MoeWeights& weights, const Matrix<const Index>& topk_ids,
           const AnyArray& topk_weights, const AnyOutput& out, const FfnOptions& options = {});

}  // namespace tilewright::ops
