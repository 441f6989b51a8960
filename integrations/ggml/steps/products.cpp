#include "products.hpp"

#include <map>

#include "../buffers.hpp"
#include "ggml-backend-impl.h"
#include "matchers.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

/// A product's parameters are the precision of its sums, a hint, and that of each source.
constexpr int product_parameters = 4;
constexpr int product_hint = 1;  // With one, ggml has a faster way, such as a Hadamard transform.
constexpr int activation_precision = 3;

/// Quantised weights outside the packed buffer are packed for each use, which few rows do not
/// repay. A matrix that is not marked as weights is always taken: ggml's own tests have only such.
bool takes_weights(Node weights, Index rows) {
  constexpr Index fewest_rows = 32;
  if (!is_packable(weights)) return false;
  return float_type(weights->type) || is_in_packed_buffer(weights) || rows >= fewest_rows ||
         weights->buffer == nullptr || weights->buffer->usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

/// Multiplies each expert's rows in turn.
Status multiply_by_experts(Node node, Recorder& recorder) {
  const Node x = node->src[1];
  const auto weights = recorder.weights(node->src[0]);
  TILEWRIGHT_TRY(weights.status());
  const Result<Matrix<const Index>> ids = recorder.indices(node->src[2]);
  TILEWRIGHT_TRY(ids.status());

  struct Rows {
    std::vector<Index> offsets;  // In x, whose rows need not be evenly spaced.
    std::vector<Index> results;
  };
  std::map<Index, Rows> by_expert;
  for (Index token = 0; token < ids->rows(); ++token) {
    for (Index choice = 0; choice < ids->columns(); ++choice) {
      const Index expert = (*ids)(token, choice);
      const Index result = token * ids->columns() + choice;
      if (expert == -1) {  // It marks an unused choice.
        std::fill_n(static_cast<f32*>(node->data) + result * node->ne[0], node->ne[0], 0.0F);
        continue;
      }
      if (expert < 0 || expert >= std::ssize(*weights))
        return invalid_value(node->name, " has expert ", expert, "; there are ", weights->size());
      Rows& rows = by_expert[expert];
      rows.offsets.push_back(token * stride_of(x, 2) + choice % x->ne[1] * stride_of(x, 1));
      rows.results.push_back(result);
    }
  }

  const Index k = x->ne[0];
  const Index n = node->ne[0];
  const auto [context, activations] = rounding_of(node, recorder);
  const AnyOutput out = array(static_cast<f32*>(node->data), {ggml_nrows(node), n});
  std::vector<f32> memory;
  for (const auto& [expert, rows] : by_expert) {
    const Index count = std::ssize(rows.results);
    memory.resize(static_cast<std::size_t>(count * (k + n)));
    const AnyOutput inputs = array(memory.data(), {count, k});
    const AnyOutput products = array(memory.data() + count * k, {count, n});
    const ArrayLayout by_offset(std::array{std::ranges::max(rows.offsets) + 1, k},
                                std::array<Index, 2>{1, 1});
    TILEWRIGHT_TRY(
        ops::gather_rows(array_of(x).with_layout(by_offset), rows.offsets, inputs, context));
    TILEWRIGHT_TRY(ops::linear(inputs, weights->data()[expert], products,
                               {.execution = {context}, .activations = activations}));
    TILEWRIGHT_TRY(ops::scatter_rows(products, rows.results, out, context));
  }
  return {};
}

/// Views a tensor with each batch axis split in two: into the extent of `shared`'s, and the repeats
/// of each of its matrices. That turns ggml's grouped broadcast into NumPy's.
AnyOutput in_groups(Node tensor, Node shared) {
  ArrayLayout layout = array_of(tensor, 2).layout();
  for (int axis = 2; axis < GGML_MAX_DIMS; ++axis) {
    const Index repeats = tensor->ne[axis] / shared->ne[axis];
    layout.set(2 * axis - 2, repeats, stride_of(tensor, axis));
    layout.set(2 * axis - 1, shared->ne[axis], repeats * stride_of(tensor, axis));
  }
  return array_of(tensor).with_layout(layout);
}

bool is_product_of_floats(Node node, ggml_op op, int sources) {
  return node->op == op && has_at_most(node, sources, product_parameters) &&
         parameter<int>(node, product_hint) == 0 && node->type == GGML_TYPE_F32 &&
         ggml_is_contiguous(node) && is_floats(node->src[1]);
}

}  // namespace

bool is_linear(Node node) {
  return is_product_of_floats(node, GGML_OP_MUL_MAT, 2) && node->src[0]->ne[2] == 1 &&
         takes_weights(node->src[0], ggml_nrows(node));
}

bool is_expert_product(Node node) {
  return is_product_of_floats(node, GGML_OP_MUL_MAT_ID, 3) && is_float_rows(node->src[1]) &&
         !ggml_is_empty(node->src[0]) &&
         takes_weights(node->src[0], ggml_nrows(node) / node->src[0]->ne[2]);
}

Rounding rounding_of(Node product, const Recorder& recorder) {
  const int asked = parameter<int>(product, activation_precision);
  const auto allows = [&](ggml_prec own) { return asked == GGML_PREC_UNDEFINED || asked >= own; };
  // AMX's tiles, which fast maths would use, read weights too slowly for a few rows.
  constexpr Index fewest_rows_on_amx = 16;
  const bool is_faster =
      *AllTargets::choose() != Isa::amx || ggml_nrows(product) >= fewest_rows_on_amx;
  Context context = recorder.context();
  context.fast_math =
      product->src[0]->type == GGML_TYPE_BF16 && allows(GGML_PREC_BF16) && is_faster;
  const bool keeps_floats = !float_type(product->src[0]->type) && !allows(GGML_PREC_Q8);
  return {context, keeps_floats ? ActivationFormat::floating : ActivationFormat::automatic};
}

std::optional<Step> match_batched_product(const Fusion& /*fusion*/, Node node) {
  if (!is_product_of_floats(node, GGML_OP_MUL_MAT, 2) || !is_floats(node->src[0]))
    return std::nullopt;
  return Step{node, {}, [node, b = node->src[0]](Recorder& recorder) {
                return ops::matmul(in_groups(node->src[1], b), in_groups(b, b).transposed(),
                                   in_groups(node, b),
                                   {.execution = {rounding_of(node, recorder).context}});
              }};
}

std::optional<Step> match_expert_product(const Fusion& /*fusion*/, Node node) {
  if (!is_expert_product(node)) return std::nullopt;
  const auto record = [node](Recorder& recorder) {
    return recorder.between_launches(Step{node}.arrays(),
                                     std::bind_front(multiply_by_experts, node));
  };
  return Step{node, {}, record, {node->src[0]}};
}

}  // namespace tilewright::ggml
