#pragma once

#include <optional>

#include "tilewright/core/array.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright::ops {

enum class Scoring : std::uint8_t { softmax, sigmoid };

struct RouteOptions {
  Scoring scoring = Scoring::softmax;

  /// Whether a token's weights are divided by their sum.
  bool renormalize = true;

  /// The factor by which the weights are then multiplied.
  f32 scale = 1;

  /// [experts]. It is added to the scores when choosing experts, but not to the weights.
  std::optional<AnyArray> bias{};

  /// The experts are in this many equal groups, of which only the best `top_groups` are chosen
  /// from. A group is as good as its best expert; with a bias, as its best two together.
  Index groups = 1;
  std::optional<Index> top_groups{};  ///< By default, all.

  Context context{};
};

/// Chooses each token's experts from `logits`, which is [..., experts]. Both results are [tokens,
/// top_k], best first. Of equal experts the first wins, and NaN wins over any number.
Status route(const AnyArray& logits, const Matrix<Index>& topk_ids, const Matrix<f32>& topk_weights,
             const RouteOptions& options = {});

}  // namespace tilewright::ops
