#pragma once

#include "../step.hpp"

// A matcher returns the step whose result is `node`, if it knows one. It must not read any data.

namespace tilewright::ggml {

using Matcher = std::optional<Step> (*)(const Fusion& fusion, Node node);

/// The experts of a MoE with the weighted sum of their results, and any residual.
std::optional<Step> match_moe(const Fusion& fusion, Node node);

/// A norm with its weight and bias.
std::optional<Step> match_norm(const Fusion& fusion, Node node);

/// A recurrent layer's convolution with its bias and activation, or the copy of its last inputs.
std::optional<Step> match_convolution(const Fusion& fusion, Node node);

/// Element-wise nodes. They become the epilogue of any products that they use.
std::optional<Step> match_expression(const Fusion& fusion, Node node);

std::optional<Step> match_batched_product(const Fusion& fusion, Node node);
std::optional<Step> match_expert_product(const Fusion& fusion, Node node);
std::optional<Step> match_attention(const Fusion& fusion, Node node);
std::optional<Step> match_scan(const Fusion& fusion, Node node);
std::optional<Step> match_rope(const Fusion& fusion, Node node);
std::optional<Step> match_row_copy(const Fusion& fusion, Node node);
std::optional<Step> match_copy(const Fusion& fusion, Node node);

/// The first that matches is used.
inline constexpr std::array<Matcher, 11> matchers{match_moe,
                                                  match_norm,
                                                  match_convolution,
                                                  match_expression,
                                                  match_batched_product,
                                                  match_expert_product,
                                                  match_attention,
                                                  match_scan,
                                                  match_rope,
                                                  match_row_copy,
                                                  match_copy};

}  // namespace tilewright::ggml
