#include "call.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/norm.hpp"
#include "tilewright/ops/rope.hpp"
#include "tilewright/ops/route.hpp"

using tw::detail::Arguments;
using tw::detail::call_from_c;
using tw::detail::or_defaults;

namespace {

tw::ops::FfnOptions ffn_options(Arguments& given, const tw_ffn_options& asked) {
  return {.activation = given.activation(asked.activation, tw::ops::Activation::silu),
          .gate_bias = given.optional("gate_bias", asked.gate_bias),
          .up_bias = given.optional("up_bias", asked.up_bias),
          .down_bias = given.optional("down_bias", asked.down_bias),
          .residual = given.optional("residual", asked.residual),
          .norm = given.norm(asked.norm),
          .activations = given.activations(asked.activations)};
}

}  // namespace

tw_status tw_normalize(const tw_array* x, const tw_norm* norm, const tw_array* out) {
  return call_from_c([&](Arguments& given) {
    const tw::AnyArray input = given.array("x", x);
    given.require("norm", norm);
    const std::optional<tw::Norm> how = given.norm(norm);
    const tw::AnyOutput result = given.output("out", out);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::normalize(input, *how, result);
  });
}

tw_status tw_rope_table(const double* frequencies, int64_t count, const tw_array* table) {
  return call_from_c([&](Arguments& given) {
    const auto pairs = given.list("frequencies", frequencies, count);
    const tw::AnyOutput result = given.output("table", table);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::rope_table(pairs, result);
  });
}

tw_status tw_rope(const tw_array* x, const int64_t* positions, int64_t tokens,
                  const tw_array* table, const tw_array* out, const tw_rope_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw_rope_options asked = or_defaults(options);
    const tw::AnyArray input = given.array("x", x);
    const tw::ops::Rope rotation{given.list("positions", positions, tokens),
                                 given.array("table", table), asked.interleaved != 0, asked.offset};
    const tw::AnyOutput result = given.output("out", out);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::rope(input, rotation, result);
  });
}

tw_status tw_matmul(const tw_array* a, const tw_array* b, const tw_array* out,
                    const tw_matmul_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw_matmul_options asked = or_defaults(options);
    const tw::AnyArray left = given.array("a", a);
    const tw::AnyArray right = given.array("b", b);
    const tw::AnyOutput result = given.output("out", out);
    const tw::ops::MatmulOptions terms{.c = given.optional("c", asked.c),
                                       .alpha = asked.alpha != nullptr ? *asked.alpha : 1,
                                       .beta = asked.beta != nullptr ? *asked.beta : 1,
                                       .bias = given.optional("bias", asked.bias),
                                       .activation = given.activation(asked.activation)};
    TILEWRIGHT_TRY(given.status());
    return tw::ops::matmul(left, right, result, terms);
  });
}

tw_status tw_linear(const tw_array* x, const tw_weights* w, const tw_array* out,
                    const tw_linear_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw_linear_options asked = or_defaults(options);
    const tw::AnyArray input = given.array("x", x);
    const tw::ops::LinearWeights weights = given.weights("w", w);
    const tw::AnyOutput result = given.output("out", out);
    const tw::ops::LinearOptions terms{.bias = given.optional("bias", asked.bias),
                                       .activation = given.activation(asked.activation),
                                       .residual = given.optional("residual", asked.residual),
                                       .activations = given.activations(asked.activations),
                                       .norm = given.norm(asked.norm)};
    TILEWRIGHT_TRY(given.status());
    return tw::ops::linear(input, weights, result, terms);
  });
}

tw_status tw_ffn(const tw_array* x, const tw_weights* gate, const tw_weights* up,
                 const tw_weights* down, const tw_array* out, const tw_ffn_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw::AnyArray input = given.array("x", x);
    tw::ops::FfnLayers layers{given.weights("up", up), given.weights("down", down)};
    if (gate != nullptr) layers.gate = given.weights("gate", gate);
    const tw::AnyOutput result = given.output("out", out);
    const tw::ops::FfnOptions terms = ffn_options(given, or_defaults(options));
    TILEWRIGHT_TRY(given.status());
    return tw::ops::ffn(input, layers, result, terms);
  });
}

tw_status tw_moe(const tw_array* x, const tw_expert* experts, int64_t count,
                 const int64_t* topk_ids, const tw_array* topk_weights, const tw_array* out,
                 const tw_ffn_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw::AnyArray input = given.array("x", x);
    std::vector<tw::ops::LinearWeights> gates;
    std::vector<tw::ops::LinearWeights> ups;
    std::vector<tw::ops::LinearWeights> downs;
    for (const tw_expert& expert : given.list("experts", experts, count)) {
      gates.push_back(given.weights("an expert's gate", expert.gate));
      ups.push_back(given.weights("an expert's up", expert.up));
      downs.push_back(given.weights("an expert's down", expert.down));
    }
    const tw::AnyArray shares = given.array("topk_weights", topk_weights);
    const auto ids = given.matrix("topk_ids", topk_ids, shares.rows(), shares.columns());
    const tw::AnyOutput result = given.output("out", out);
    const tw::ops::FfnOptions terms = ffn_options(given, or_defaults(options));
    TILEWRIGHT_TRY(given.status());
    return tw::ops::moe(input, {.gate_up = gates, .down = downs, .up = ups}, ids, shares, result,
                        terms);
  });
}

tw_status tw_route(const tw_array* logits, int64_t top_k, int64_t* topk_ids, float* topk_weights,
                   const tw_route_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw_route_options asked = or_defaults(options);
    const tw::AnyArray input = given.array("logits", logits);
    const auto ids = given.matrix("topk_ids", topk_ids, input.rows(), top_k);
    const auto weights = given.matrix("topk_weights", topk_weights, input.rows(), top_k);
    const tw::ops::RouteOptions how{
        .scoring = asked.sigmoid != 0 ? tw::ops::Scoring::sigmoid : tw::ops::Scoring::softmax,
        .renormalize = asked.keeps_scores == 0,
        .scale = asked.scale != 0 ? asked.scale : 1,
        .bias = given.optional("bias", asked.bias),
        .groups = asked.groups != 0 ? asked.groups : 1,
        .top_groups = asked.top_groups != 0 ? std::optional(asked.top_groups) : std::nullopt};
    TILEWRIGHT_TRY(given.status());
    return tw::ops::route(input, ids, weights, how);
  });
}
