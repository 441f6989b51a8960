// llama.cpp writes a MoE as products by each token's experts, a gated activation between them, a
// product by the routing weights, and a sum of one view for each choice.

#include "functions.hpp"
#include "matchers.hpp"
#include "products.hpp"
#include "tilewright/ops/feed_forward.hpp"

namespace tilewright::ggml {
namespace {

/// An expert product, and the experts' biases if it has them.
struct ExpertLayer {
  Node product = nullptr;
  Node bias = nullptr;
};

struct MoeNodes {
  ExpertLayer gate;  ///< If `up` has no product, this has both, with the gate first.
  ExpertLayer up;
  ExpertLayer down;
  Node activation = nullptr;
  Node shares = nullptr;  ///< The routing weights.
  Node residual = nullptr;

  Node x() const { return gate.product->src[1]; }
  Node ids() const { return down.product->src[2]; }
};

/// Walks back from the sum. Each function returns whether its part of the pattern is there.
class MoeMatcher {
 public:
  MoeNodes found;
  std::vector<Node> fused;

  explicit MoeMatcher(const Fusion& fusion) : fusion_(fusion) {}

  bool match(Node sum) {
    const Node weighted = match_sum(sum);
    if (weighted == nullptr ||
        !take(weighted, GGML_OP_MUL, static_cast<std::size_t>(weighted->ne[1])))
      return false;
    found.shares = weighted->src[1];
    const std::array<Index, GGML_MAX_DIMS> shape{1, weighted->ne[1], weighted->ne[2], 1};
    if (!is_floats(found.shares) || !std::ranges::equal(found.shares->ne, shape) ||
        !match_layer(weighted->src[0], 1, found.down))
      return false;
    found.activation = found.down.product->src[1];
    return match_gated(found.activation) && found.x()->ne[1] == 1;
  }

 private:
  bool take(Node node, ggml_op op, std::size_t users = 1) {
    if (node == nullptr || node->op != op || fusion_.users(node).size() != users) return false;
    const bool is_checked_later =
        op == GGML_OP_VIEW || op == GGML_OP_GLU || op == GGML_OP_MUL_MAT_ID;
    if (!is_checked_later && !has_at_most(node, op == GGML_OP_ADD_ID ? 3 : 2, 0)) return false;
    fused.push_back(node);
    return true;
  }

  /// Returns the tensor of [tokens, choices, outputs] whose choices `sum` adds up, or null.
  Node match_sum(Node sum) {
    std::vector<Node> views;
    if (sum->op == GGML_OP_CONT) views.push_back(sum->src[0]);
    for (Node link = sum; link->op == GGML_OP_ADD; link = link->src[0]) {
      views.push_back(link->src[1]);
      if (take(link->src[0], GGML_OP_ADD)) continue;
      views.push_back(link->src[0]);
      break;
    }
    const Node whole = views.empty() ? nullptr : views.back()->src[0];
    if (whole == nullptr || whole->ne[1] != std::ssize(views)) return nullptr;
    for (std::size_t choice = views.size(); const Node view : views) {
      const std::array<Index, GGML_MAX_DIMS> shape{whole->ne[0], whole->ne[2], 1, 1};
      if (!take(view, GGML_OP_VIEW) || view->src[0] != whole ||
          !std::ranges::equal(view->ne, shape) || view->nb[1] != whole->nb[2] ||
          view->view_offs != --choice * whole->nb[1])
        return nullptr;
    }
    return whole;
  }

  bool match_layer(Node node, std::size_t users, ExpertLayer& layer) {
    const Node last = node;
    if (take(node, GGML_OP_ADD_ID, users)) {
      layer.bias = node->src[1];
      node = node->src[0];
      users = 1;
      if (!is_floats(layer.bias) || last->src[2] != node->src[2]) return false;
    }
    layer.product = node;
    return take(node, GGML_OP_MUL_MAT_ID, users) && is_expert_product(node) &&
           node->src[2] == found.ids() &&
           std::ranges::equal(node->op_params, found.down.product->op_params);
  }

  bool match_gated(Node gated) {
    if (!take(gated, GGML_OP_GLU) || !is_function(gated) || gated->src[1] == nullptr) return false;
    const Node gate = gated->src[0];
    const Node up = gated->src[1];
    if (!take(gate, GGML_OP_VIEW)) {
      return match_layer(gate, 1, found.gate) && match_layer(up, 1, found.up) &&
             found.up.product->src[1] == found.x();
    }
    const Node both = gate->src[0];
    const auto is_half = [&](Node view, std::size_t number) {
      return view->src[0] == both && 2 * view->ne[0] == both->ne[0] &&
             view->view_offs == number * both->nb[1] / 2 && view->nb[1] == both->nb[1] &&
             view->nb[2] == both->nb[2];
    };
    return take(up, GGML_OP_VIEW) && is_half(gate, 0) && is_half(up, 1) &&
           match_layer(both, 2, found.gate);
  }

  const Fusion& fusion_;
};

/// Returns `count` columns of the experts' biases, if there are any.
std::optional<AnyArray> biases(Node bias, Index first, Index count) {
  if (bias == nullptr) return std::nullopt;
  const AnyOutput turned = array_of(bias, 2).transposed();
  ArrayLayout layout = turned.layout();
  layout.set(1, count, layout.stride(1));
  return turned.from({}, first, layout).transposed();
}

Status record_moe(const MoeNodes& moe, Node out, Recorder& recorder) {
  const bool is_merged = moe.up.product == nullptr;
  const auto gate = recorder.weights(moe.gate.product->src[0]);
  const auto up = is_merged ? gate : recorder.weights(moe.up.product->src[0]);
  const auto down = recorder.weights(moe.down.product->src[0]);
  const Result<Matrix<const Index>> ids = recorder.indices(moe.ids());
  for (const Status& status : {gate.status(), up.status(), down.status(), ids.status()})
    TILEWRIGHT_TRY(status);

  epilogue::Program gated;
  apply_function(gated, moe.activation, [&](int number) { return gated.accumulator(number); });
  const Index inner = moe.activation->ne[0];
  const auto [context, activations] = rounding_of(moe.down.product, recorder);
  ops::FfnOptions options{
      .gate_function = &gated,
      .gate_bias = biases(moe.gate.bias, 0, inner),
      .up_bias = is_merged ? biases(moe.gate.bias, inner, inner) : biases(moe.up.bias, 0, inner),
      .down_bias = biases(moe.down.bias, 0, out->ne[0]),
      .activations = activations,
      .context = context};
  if (moe.residual != nullptr) options.residual = array_of(moe.residual, 2);
  ops::MoeWeights weights{*gate, *down};
  if (!is_merged) weights.up = *up;
  const auto without_axis = [](Node tensor, int axis) {
    return array_of(tensor).with_layout(array_of(tensor, 3).layout().without_axis(axis));
  };
  return ops::moe(without_axis(moe.x(), 1), weights, *ids, without_axis(moe.shares, 0),
                  array_of(out, 2), options);
}

std::optional<Step> moe_step(const Fusion& fusion, Node node, Node sum, Node residual) {
  MoeMatcher matcher(fusion);
  if (sum != node) matcher.fused.push_back(sum);
  if (!is_float_rows(node) || !has_at_most(node, 2, 0) || !matcher.match(sum)) return std::nullopt;
  matcher.found.residual = residual;
  Step step{node, matcher.fused, std::bind_front(record_moe, matcher.found, node)};
  for (const ExpertLayer& layer : {matcher.found.gate, matcher.found.up, matcher.found.down}) {
    if (layer.product != nullptr) step.weights.push_back(layer.product->src[0]);
  }
  return step;
}

}  // namespace

std::optional<Step> match_moe(const Fusion& fusion, Node node) {
  if (std::optional<Step> step = moe_step(fusion, node, node, nullptr)) return step;
  if (node->op != GGML_OP_ADD || !fusion.takes(node->src[0]) || !is_floats(node->src[1]) ||
      !ggml_are_same_shape(node, node->src[1]))
    return std::nullopt;
  return moe_step(fusion, node, node->src[0], node->src[1]);
}

}  // namespace tilewright::ggml
