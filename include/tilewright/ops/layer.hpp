#pragma once

#include <variant>

#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/route.hpp"

// A layer of a decoder, an encoder or a hybrid, described as data and made of the ready operators.
// Everything is borrowed.

namespace tilewright::comm {
class Team;
}

namespace tilewright::ops {

struct Projection {
  LinearWeights weights;
  std::optional<AnyArray> bias{};
  std::optional<Lora> lora{};
};

/// Projections of one input, whose outputs lie side by side.
using Projections = std::span<const Projection>;

// The mixers, which carry information between tokens.

struct SelfAttention {
  Projections qkv;  ///< They give the query heads, the key heads and the value heads.
  Index head_size;
  std::optional<Norm> query_norm{};  ///< Of each head, as is `key_norm`.
  std::optional<Norm> key_norm{};

  /// Whether a gate follows each query head, whose sigmoid multiplies that head's result.
  bool gated = false;
};

/// DeepSeek's. It needs a latent cache, which has each token's compressed values and rotated key.
struct LatentAttention {
  Index heads;
  std::optional<Projection> query_down;
  std::optional<Norm> query_norm;  ///< Of what `query_down` gives.
  Projection query;                ///< Each head has a plain part, and then one that is rotated.
  Projection latent;               ///< It gives the compressed values, and then the key to rotate.
  Norm latent_norm;

  /// [heads × (plain part + value size), compressed values]
  AnyArray expansion;

  /// Whether a rotated part's even elements are first moved before its odd ones.
  bool separates_pairs = false;
};

/// What a recurrent mixer does to its projections first. A token's decay is e^(-e^a_log × dt),
/// where dt = softplus(its own + dt_bias).
struct RecurrentInputs {
  Projections projections;
  AnyArray conv_weight;  ///< [channels, taps]. SiLU follows the convolution.
  std::optional<AnyArray> conv_bias;
  AnyArray a_log;  ///< [heads], as is `dt_bias`.
  AnyArray dt_bias;
};

/// Qwen3.5's. Its projections give q, k, v, the output's gate, beta and dt.
struct GatedDeltaNet {
  RecurrentInputs inputs;
  Norm norm;  ///< Of each head.

  /// Whether each key head has its q, k, v and gate together, and later its beta and dt, as in
  /// Qwen3-Next.
  bool interleaved = false;
};

/// Its projections give the output's gate, x, b, c and dt.
struct Mamba2 {
  RecurrentInputs inputs;
  AnyArray d;  ///< [heads]
  Norm norm;   ///< Of each group, but with a weight for all of them.
  Index norm_groups = 1;
};

using Mixer = std::variant<SelfAttention, LatentAttention, GatedDeltaNet, Mamba2>;

/// down(activation(gate x) × up x). If there is no `gate`, and `up` has twice the outputs that
/// `down` takes, their first half is the gate. Otherwise it is down(activation(up x)).
struct DenseFfn {
  Projection up;
  Projection down;
  std::optional<Projection> gate{};
  Activation activation = Activation::silu;
};

/// A mixture of experts.
struct RoutedFfn {
  Projection router;
  Index top_k;
  MoeWeights experts;

  // The layer sets their contexts, norm and residual.
  RouteOptions routing{};
  FfnOptions options{};

  /// An expert that every token uses, times the sigmoid of any `shared_gate`.
  std::optional<DenseFfn> shared{};
  std::optional<Projection> shared_gate{};
};

/// The norms around a mixer or an FFN f, which give sum(x + output(f(input(x)))).
struct Norms {
  std::optional<Norm> input{};
  std::optional<Norm> output{};
  std::optional<Norm> sum{};
};

struct Layer {
  Norms mixer_norms;
  Mixer mixer;
  Projection output;  ///< The mixer's last step.
  Norms ffn_norms{};
  std::variant<std::monostate, DenseFfn, RoutedFfn> ffn{};

  /// Whether the FFN reads the layer's input, and not the mixer's sum.
  bool parallel = false;
};

/// A recurrent mixer's states, shaped as the operators have them. They are updated in place, and
/// their first axis says how many sequences share the tokens equally.
struct RecurrentState {
  AnyOutput convolution;
  AnyOutput scan;
};

/// What a layer remembers of earlier tokens. An encoder's remembers nothing.
using LayerState = std::variant<std::monostate, KVCache, RecurrentState>;

/// A batch whose sequences have equally many new tokens, and each one block of the cache.
struct EvenBatch {
  Range keys;  ///< Where each sequence's keys lie in its block, with those of its new tokens.
};

/// What the layers of one step share. A recurrent mixer uses none of the first three.
struct LayerStep {
  std::optional<Rope> rope{};
  std::span<const Index> slots{};

  /// Varlen is for a layer with no cache, and the others for one with a cache.
  std::variant<attention::Paged, EvenBatch, attention::Varlen> sequences{};

  /// Its context serves all the layer's operators.
  AttentionOptions attention{.causal = true};
  ScoreOptions scores{};

  /// The type of the values between the operators. By default it is x's.
  std::optional<DType> dtype{};

  /// If it is given, only these tokens go on after the mixer, as a last layer's need to.
  std::optional<std::span<const Index>> kept_tokens{};

  /// If it is given, each rank has some of the heads and of the FFN's intermediate, and all have
  /// the whole bias of `output` and of `down`.
  comm::Team* team = nullptr;

  /// [sequences, tokens, 1]: 0 for padding, and 1 for a token. A recurrent mixer multiplies its
  /// input by it, and Mamba-2 also what its convolution gives. Attention has its own mask.
  std::optional<AnyArray> padding_mask{};
};

/// Adds the tokens of x to `state`, and writes the layer's result. Both arrays are [tokens,
/// hidden], and `out` may be `x`. If a projection has the wrong shape, nothing has been
/// written. An error in the experts or in a mixer's own arrays may come after `state` has changed.
Status transformer_layer(const AnyArray& x, const Layer& layer, const LayerState& state,
                         const LayerStep& step, const AnyOutput& out);

}  // namespace tilewright::ops
