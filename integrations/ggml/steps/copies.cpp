// Row lookups, cache writes, and copies that change a layout or a type of floats.

#include "../buffers.hpp"
#include "matchers.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

Status copy_rows(Node node, Recorder& recorder) {
  const Node from = node->src[0];
  const Result<Matrix<const Index>> indices = recorder.indices(node->src[1]);
  TILEWRIGHT_TRY(indices.status());
  const std::span ids(indices->data(), static_cast<std::size_t>(indices->columns()));
  if (node->op == GGML_OP_SET_ROWS)
    return ops::scatter_rows(array_of(from, 2), ids, array_of(node, 2), recorder.context());
  const std::vector<ops::Weights> packed = packed_matrices(from);
  if (packed.empty() || from != owner_of(from))
    return ops::gather_rows(array_of(from, 2), ids, array_of(node, 2), recorder.context());
  return packed[0].rows(ids, array_of(node).at<f32>({{}, {0, node->ne[1]}, {0, node->ne[0]}}),
                        recorder.context());
}

}  // namespace

std::optional<Step> match_row_copy(const Fusion& /*fusion*/, Node node) {
  // A transposed cache is written as rows of one element, for which ggml's loop is faster.
  constexpr Index narrowest = 16;
  if (node->op != GGML_OP_GET_ROWS && node->op != GGML_OP_SET_ROWS) return std::nullopt;
  const Node from = node->src[0];
  const Node ids = node->src[1];
  if (!has_at_most(node, 3, 0) || !ggml_is_matrix(from) || !ggml_is_vector(ids) ||
      !ggml_is_contiguous(ids) || !is_float_rows(node))
    return std::nullopt;
  Step step{node, {}, std::bind_front(copy_rows, node)};
  if (node->op == GGML_OP_GET_ROWS && node->type == GGML_TYPE_F32 && is_in_packed_buffer(from) &&
      is_packable(from)) {
    step.weights.push_back(from);
    return step;
  }
  return is_float_rows(from) && from->ne[0] >= narrowest ? std::optional(step) : std::nullopt;
}

std::optional<Step> match_copy(const Fusion& /*fusion*/, Node node) {
  const bool is_copy =
      node->op == GGML_OP_CPY || node->op == GGML_OP_CONT || node->op == GGML_OP_DUP;
  if (!is_copy || !has_at_most(node, 2, 0) || !is_float_rows(node) || !is_float_rows(node->src[0]))
    return std::nullopt;
  // The elements are copied in order, so a contiguous side can take the other's shape.
  AnyOutput from = array_of(node->src[0]);
  AnyOutput to = array_of(node);
  const auto shaped_as = [](Node tensor) {
    return ArrayLayout(std::array{tensor->ne[3], tensor->ne[2], tensor->ne[1], tensor->ne[0]});
  };
  if (ggml_is_contiguous(node)) {
    to = to.with_layout(shaped_as(node->src[0]));
  } else if (ggml_is_contiguous(node->src[0])) {
    from = from.with_layout(shaped_as(node));
  } else if (!ggml_are_same_shape(node, node->src[0])) {
    return std::nullopt;
  }
  return Step{node, {}, [from, to](Recorder& recorder) {
                epilogue::Program copy;
                copy.load(from);
                return ops::evaluate(copy, to, recorder.context());
              }};
}

}  // namespace tilewright::ggml
