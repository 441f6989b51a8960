// A tree of element-wise nodes. If products are among its leaves, the tree is their epilogue, and a
// norm before them is their prologue.

#include "functions.hpp"
#include "matchers.hpp"
#include "norm.hpp"
#include "products.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

class Expression {
 public:
  Expression(const Fusion& fusion, Node root) : fusion_(fusion), step_{root} {
    compute(root);
    if (!products_.empty()) take_norm();
  }

  Step step() && {
    if (products_.empty()) {
      step_.record = [program = program_, out = step_.result](Recorder& recorder) {
        return ops::evaluate(program, array_of(out), recorder.context());
      };
      return std::move(step_);
    }
    for (const Node product : products_) step_.weights.push_back(product->src[0]);
    step_.record = [program = program_, products = products_, norm = norm_,
                    out = step_.result](Recorder& recorder) {
      return multiply(products, norm, program, out, recorder);
    };
    return std::move(step_);
  }

 private:
  /// It keeps a tree within the steps and arrays that a Program can hold.
  static constexpr std::size_t most_fused = 7;

  static Status multiply(std::span<const Node> products, const std::optional<NormNodes>& norm,
                         const epilogue::Program& program, Node out, Recorder& recorder) {
    std::vector<ops::LinearWeights> weights;
    for (const Node product : products) {
      const auto own = recorder.weights(product->src[0]);
      TILEWRIGHT_TRY(own.status());
      weights.push_back(own->front());
    }
    const auto [context, activations] = rounding_of(products[0], recorder);
    ops::LinearOptions options{.execution = {context}, .activations = activations};
    if (!program.is_identity()) options.epilogue = &program;
    if (weights.size() > 1) options.second_w = weights[1];
    if (norm) options.norm = norm->norm;
    return ops::linear(array_of(norm ? norm->x : products[0]->src[1]), weights[0], array_of(out),
                       options);
  }

  Value compute(Node node) {
    if (node->op == GGML_OP_MUL_MAT) {
      products_.push_back(node);
      return program_.accumulator(static_cast<int>(products_.size() - 1));
    }
    return apply_function(program_, node, [&](int number) {
      const bool has_halves = node->op == GGML_OP_GLU && node->src[1] == nullptr;
      return has_halves ? load_half(node, number) : value_of(node->src[number]);
    });
  }

  /// One source holds a gate and what it multiplies, side by side.
  Value load_half(Node gated, int number) {
    const Index half = parameter<int>(gated, 1) != 0 ? 1 - number : number;
    return program_.load(part_of(array_of(gated->src[0]), 0, {half * gated->ne[0], gated->ne[0]}));
  }

  Value value_of(Node node) {
    if (!can_fuse(node)) return program_.load(array_of(node));
    step_.fused.push_back(node);
    return compute(node);
  }

  bool can_fuse(Node node) const {
    if (!fusion_.takes(node) || !ggml_are_same_shape(node, step_.result) ||
        step_.fused.size() >= most_fused)
      return false;
    if (is_linear(node)) return products_.empty() || (products_.size() == 1 && pairs_with(node));
    // ggml's own fusions end at a gated activation, so its tests read those without marking them.
    return is_function(node) && node->op != GGML_OP_GLU && !norm_ending_in(fusion_, node) &&
           !match_moe(fusion_, node) && !match_convolution(fusion_, node);
  }

  /// Whether one launch can compute this product and the first, with one copy of their input.
  bool pairs_with(Node second) const {
    const Node first = products_[0];
    return first->src[1] == second->src[1] && first->src[0]->type == second->src[0]->type &&
           first->src[0]->buffer == second->src[0]->buffer &&
           std::ranges::equal(first->op_params, second->op_params);
  }

  /// A callback that watches a product ends the graph there, and may read the product's input, as
  /// llama-imatrix does. The last node's input is therefore always stored.
  void take_norm() {
    const Node x = products_[0]->src[1];
    const std::span<const Node> users = fusion_.users(x);
    const auto is_product_of_x = [&](Node user) {
      return is_linear(user) && user->src[1] == x && user != fusion_.nodes().all().back();
    };
    if (users.empty() || !std::ranges::all_of(users, is_product_of_x)) return;
    norm_ = norm_ending_in(fusion_, x);
    if (norm_) step_.fused.insert(step_.fused.end(), norm_->chain.begin(), norm_->chain.end());
  }

  const Fusion& fusion_;
  Step step_;
  epilogue::Program program_;
  std::vector<Node> products_;
  std::optional<NormNodes> norm_;
};

}  // namespace

std::optional<Step> match_expression(const Fusion& fusion, Node node) {
  if (!is_linear(node) && !is_function(node)) return std::nullopt;
  return Expression(fusion, node).step();
}

}  // namespace tilewright::ggml
