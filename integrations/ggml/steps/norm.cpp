#include "norm.hpp"

#include "matchers.hpp"
#include "tilewright/ops/norm.hpp"

namespace tilewright::ggml {

std::optional<NormNodes> norm_ending_in(const Fusion& fusion, Node node) {
  NormNodes found{};
  const auto take_vector = [&](ggml_op op) -> std::optional<AnyArray> {
    if (node->op != op || !has_at_most(node, 2, 0)) return std::nullopt;
    const Node vector = node->src[1];
    if (!fusion.takes(node->src[0]) || !is_float_rows(vector) || !ggml_is_vector(vector) ||
        vector->ne[0] != node->ne[0])
      return std::nullopt;
    found.chain.push_back(std::exchange(node, node->src[0]));
    return array_of(vector, 1);
  };
  if (!is_float_rows(node)) return std::nullopt;
  found.norm.bias = take_vector(GGML_OP_ADD);
  found.norm.weight = take_vector(GGML_OP_MUL);
  if ((node->op != GGML_OP_RMS_NORM && node->op != GGML_OP_NORM) || !has_at_most(node, 1, 1) ||
      !is_float_rows(node->src[0]))
    return std::nullopt;
  found.norm.kind = node->op == GGML_OP_NORM ? NormKind::layer : NormKind::rms;
  found.norm.eps = parameter<f32>(node, 0);
  found.chain.push_back(node);
  found.x = node->src[0];
  return found;
}

std::optional<Step> match_norm(const Fusion& fusion, Node node) {
  const std::optional<NormNodes> found = norm_ending_in(fusion, node);
  if (!found) return std::nullopt;
  return Step{node,
              {found->chain.begin() + 1, found->chain.end()},
              [node, x = found->x, norm = found->norm](Recorder& recorder) {
                return ops::normalize(array_of(x), norm, array_of(node), {}, recorder.context());
              }};
}

}  // namespace tilewright::ggml
