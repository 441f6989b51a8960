// The short convolution of a recurrent layer. llama.cpp joins each channel's earlier inputs to its
// new ones, convolves that window, and copies its end back to the cache. The window is a transposed
// copy of all the tokens, so both steps read its two parts in its place where they can.

#include "matchers.hpp"
#include "tilewright/ops/recurrent.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

/// Whether the node is a window of a convolution that need not be stored.
bool is_fusable_window(const Fusion& fusion, Node node) {
  const auto convolves = [&](Node user) {
    return user->op == GGML_OP_SSM_CONV && user->src[0] == node &&
           user->src[1]->ne[0] == node->src[0]->ne[0] + 1;
  };
  return node->op == GGML_OP_CONCAT && has_at_most(node, 2, 0) && node->type == GGML_TYPE_F32 &&
         is_floats(node->src[0]) && is_floats(node->src[1]) &&
         std::ranges::any_of(fusion.users(node), convolves);
}

/// Matches the copy of a window's last inputs.
std::optional<Step> match_window_end(const Fusion& fusion, Node node) {
  const Node end = node->src[0];
  if (!has_at_most(node, 2, 0) || !fusion.takes(end, GGML_OP_VIEW) ||
      !is_fusable_window(fusion, end->src[0]))
    return std::nullopt;
  const Node window = end->src[0];
  const Node earlier = window->src[0];
  const Index tokens = window->src[1]->ne[0];
  if (!ggml_are_same_shape(end, earlier) || !ggml_is_3d(end) ||
      !std::ranges::equal(std::span(end->nb).first(3), std::span(window->nb).first(3)) ||
      end->view_offs != ggml_row_size(window->type, tokens) || !is_float_rows(node) ||
      node->ne[0] != end->ne[0] * end->ne[1] || node->ne[1] != end->ne[2])
    return std::nullopt;
  return Step{node, {end, window}, [=](Recorder& recorder) {
                const Index width = end->ne[0];
                const AnyOutput to = array_of(node).with_layout(
                    ArrayLayout(std::array{end->ne[2], end->ne[1], width},
                                std::array{stride_of(node, 1), width, Index{1}}));
                const auto copy = [&](Node from, Range inputs, Index place) {
                  epilogue::Program program;
                  program.load(part_of(array_of(from, 3), 0, inputs).transposed());
                  return ops::evaluate(program, part_of(to, 0, {place, inputs.size}).transposed(),
                                       recorder.context());
                };
                const Index staying = std::max<Index>(width - tokens, 0);
                if (staying > 0) TILEWRIGHT_TRY(copy(earlier, {tokens, staying}, 0));
                return copy(window->src[1], {tokens - (width - staying), width - staying}, staying);
              }};
}

}  // namespace

std::optional<Step> match_convolution(const Fusion& fusion, Node node) {
  if (node->op == GGML_OP_CPY) return match_window_end(fusion, node);
  Step step{node};
  const auto take_source = [&] { return step.fused.emplace_back(node = node->src[0]); };
  const bool activates = node->op == GGML_OP_UNARY &&
                         ggml_get_unary_op(node) == GGML_UNARY_OP_SILU && has_at_most(node, 1, 1) &&
                         fusion.takes(node->src[0]);
  if (activates) take_source();
  Node bias = nullptr;
  if (node->op == GGML_OP_ADD && has_at_most(node, 2, 0) && fusion.takes(node->src[0]) &&
      is_floats(node->src[1]) && ggml_is_vector(node->src[1]) &&
      node->src[1]->ne[0] == node->ne[0]) {
    bias = node->src[1];
    take_source();
  }
  if (node->op != GGML_OP_SSM_CONV || !has_at_most(node, 2, 0) || !is_floats(step.result) ||
      !is_floats(node->src[0]) || !is_floats(node->src[1]))
    return std::nullopt;
  const Node window = node->src[0];
  const Node weight = node->src[1];
  const bool has_parts = is_fusable_window(fusion, window) && window->src[1]->ne[0] == node->ne[1];
  if (has_parts) step.fused.push_back(window);

  step.record = [=, out = step.result](Recorder& recorder) {
    const Index width = weight->ne[0] - 1;
    const AnyOutput earlier =
        has_parts ? array_of(window->src[0], 3) : part_of(array_of(window, 3), 0, {0, width});
    const AnyOutput x = has_parts ? array_of(window->src[1], 3)
                                  : part_of(array_of(window, 3), 0, {width, out->ne[1]});
    auto& unused =
        recorder.keep(std::vector<f32>(static_cast<std::size_t>(out->ne[2] * width * out->ne[0])));
    return ops::causal_conv1d({x.transposed(), array_of(weight, 2),
                               bias != nullptr ? std::optional(array_of(bias, 1)) : std::nullopt,
                               activates ? ops::Activation::silu : ops::Activation::none},
                              array_of(out, 3),
                              array(unused.data(), {out->ne[2], width, out->ne[0]}).transposed(),
                              {.state = earlier, .context = recorder.context()});
  };
  return step;
}

}  // namespace tilewright::ggml
