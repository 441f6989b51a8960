#pragma once

#include <variant>

#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/route.hpp"

// A decoder layer of Llama's and Qwen's shape, made of the ready operators. Everything is borrowed.

namespace tilewright::comm {
class Team;
}

namespace tilewright::ops {

struct Projection {
  LinearWeights weights;
  std::optional<AnyArray> bias{};
};

/// down(activation(gate x) × up x)
struct GatedFfn {
  Projection gate;
  Projection up;
  Projection down;
  Activation activation = Activation::silu;
};

/// A mixture of SwiGLU experts, and its router.
struct RoutedFfn {
  LinearWeights router;
  Index top_k;
  bool renormalize;
  MoeWeights experts;
};

struct DecoderLayer {
  Norm attention_norm;

  /// Their outputs, side by side, are the query heads, the key heads and the value heads.
  std::span<const Projection> qkv;

  std::optional<Norm> query_norm{};  ///< Of each head, as is `key_norm`.
  std::optional<Norm> key_norm{};
  Projection output;
  Norm ffn_norm{};

  /// Without one, the layer ends after attention.
  std::variant<std::monostate, GatedFfn, RoutedFfn> ffn{};
};

/// A batch whose sequences have equally many new tokens, and each one block of the cache.
struct EvenBatch {
  Index length;  ///< The keys of each sequence, with those of its new tokens.
};

/// What the layers of one step share.
struct DecoderStep {
  Rope rope;
  std::span<const Index> slots;
  std::variant<attention::Paged, EvenBatch> sequences;

  /// Its context serves all the layer's operators.
  AttentionOptions attention{.causal = true};
  ScoreOptions scores{};

  /// If it is given, only these tokens go on after attention, as a last layer's need to.
  std::optional<std::span<const Index>> kept_tokens{};

  /// If it is given, each rank has some of the heads and of the FFN's intermediate, and all have
  /// the whole bias of `output` and of `down`.
  comm::Team* team = nullptr;
};

/// Adds the tokens' keys and values to `cache`, and sets out = h + ffn(norm(h)), where h = x +
/// attention(norm(x)). Both are [tokens, hidden], and `out` may be `x`. The values between the
/// operators have x's type.
Status decoder_layer(const AnyArray& x, const DecoderLayer& layer, const KVCache& cache,
                     const DecoderStep& step, const AnyOutput& out);

}  // namespace tilewright::ops
