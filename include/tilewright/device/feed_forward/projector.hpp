#pragma once

#include "tilewright/block/feed_forward_loop.hpp"
#include "tilewright/device/fused_choice.hpp"
#include "tilewright/device/sliced_gemm.hpp"

namespace tilewright {

/// The layers of down(gate(x) ∘ up(x)), or of down(up(x)). Each may have its own format.
struct FeedForwardWeights {
  WeightView up;    ///< [intermediate, input]
  WeightView down;  ///< [output, intermediate]
  std::optional<WeightView> gate{};
};

/// How an Ffn or a Moe runs.
struct FeedForwardSettings {
  Context context{};
  FusedChoice choice{};

  /// For quantised weights. With int8 or int4, all must be of integers.
  ActivationFormat activations = ActivationFormat::automatic;
};

namespace detail {

/// Does the feed-forward loop's projections as slices of its layers.
template <class B, class Parts>
class Projector {
  using Projection = block::detail::Projection;
  using Role = block::detail::Role;

 public:
  using Prepared = typename SlicedGemm<B, Parts>::Prepared;

  /// As SlicedGemm's.
  Projector(const FeedForwardSettings& options, int workers, bool far)
      : products_({.context = options.context}, options.activations, workers, far) {}

  /// Call it for every projection, before `bytes` and `run`.
  Status plan(const FeedForwardWeights& weights, const Projection& part) {
    const Result<Index> needed = products_.plan(slice_of(weights, part));
    TILEWRIGHT_TRY(needed.status());
    Index& bytes = part.role == Role::down ? down_bytes_ : up_bytes_;
    bytes = std::max(bytes, *needed);
    return {};
  }

  /// Down has memory of its own, so that the tokens' bytes last from tile to tile.
  Index bytes() const { return up_bytes_ + down_bytes_; }
  DType multiplied() const { return products_.multiplied(); }

  void run(const FeedForwardWeights& weights, const Projection& part, const Workers& workers,
           std::byte* memory, Prepared& tokens) const {
    Prepared none;
    const bool down = part.role == Role::down;
    products_.run(slice_of(weights, part), workers, memory + (down ? up_bytes_ : 0),
                  down ? none : tokens);
  }

 private:
  static Slice slice_of(const FeedForwardWeights& weights, const Projection& part) {
    if (part.role == Role::down)
      return {weights.down, {0, weights.down.n()}, part.inner, part.a, part.sums, part.adds};
    const WeightView& view = part.role == Role::up ? weights.up : *weights.gate;
    return {view, part.inner, {0, view.k()}, part.a, part.sums, part.adds};
  }

  SlicedGemm<B, Parts> products_;
  Index up_bytes_ = 0;
  Index down_bytes_ = 0;
};

}  // namespace detail
}  // namespace tilewright
