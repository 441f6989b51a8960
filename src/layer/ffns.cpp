#include "../products/program_builder.hpp"
#include "layer_call.hpp"
#include "tilewright/device/gemm_arguments.hpp"
#include "tilewright/ops/dist.hpp"

namespace tilewright::ops::detail {
namespace {

/// Whether one launch can multiply by both, with one prepared copy of its input.
bool can_pair(const Projection& first, const Projection& second) {
  const Weights* const one = first.weights.packed();
  const Weights* const other = second.weights.packed();
  if (one == nullptr || other == nullptr || one->format() != other->format() || first.lora ||
      second.lora || one->n() != other->n() || one->k() != other->k())
    return false;
  return one->quantized() == nullptr ||
         tilewright::detail::share_activations(quantized_source(*one->quantized()),
                                               quantized_source(*other->quantized()));
}

/// inner = activation(gate x) × up x
Status project_gated(const LayerCall& call, const DenseFfn& ffn, const Projection& gate,
                     const LayerInput& input, const AnyOutput& inner) {
  epilogue::Program program;
  LinearOptions options{.epilogue = &program};
  if (can_pair(gate, ffn.up)) {
    const auto biased = [&](int number, const Projection& own) {
      const auto sum = program.accumulator(number);
      return own.bias ? program.call(add, sum, program.load(*own.bias, "a bias")) : sum;
    };
    const auto factor = activated(program, biased(0, gate), ffn.activation);
    program.call(multiply, factor, biased(1, ffn.up));
    options.second_w = ffn.up.weights;
  } else {
    TILEWRIGHT_TRY(call.project(input, ffn.up, {inner}));
    const auto factor = activated(program, program.accumulator(), ffn.activation);
    program.call(multiply, factor, program.load(inner));
  }
  return call.project(input, gate, {inner}, options);
}

}  // namespace

// This is two launches and not `ffn`. Its workers then read slices of the output's columns, and
// have no partial sums to add up however many they are.
Status feed_forward(LayerCall& call, const DenseFfn& ffn, const LayerInput& input,
                    const LayerOutput& to) {
  const DType dtype = call.dtype == DType::bf16 ? DType::bf16 : DType::f32;  // f16 could overflow.
  AnyOutput inner = call.take(input.x.rows(), outputs_of(ffn.up), dtype);
  if (ffn.gate) {
    TILEWRIGHT_TRY(project_gated(call, ffn, *ffn.gate, input, inner));
  } else if (const Index size = inputs_of(ffn.down); inner.columns() == 2 * size) {
    TILEWRIGHT_TRY(call.project(input, ffn.up, {inner}));
    Columns halves(inner);
    inner = halves.take(size);
    TILEWRIGHT_TRY(call.apply_gate(inner, ffn.activation, halves.take(size), inner));
  } else {
    TILEWRIGHT_TRY(call.project(input, ffn.up, {inner}, {.activation = ffn.activation}));
  }
  return call.project_and_sum_ranks(inner, ffn.down, to);
}

Status feed_forward(LayerCall& call, const RoutedFfn& ffn, const LayerInput& input,
                    const LayerOutput& to) {
  const Index tokens = input.x.rows();
  const AnyOutput logits = call.take(tokens, outputs_of(ffn.router), DType::f32);
  const Index choices = std::clamp<Index>(ffn.top_k, 0, logits.columns() + 1);
  const Matrix<Index> ids = call.take_matrix<Index>(tokens, choices);
  const Matrix<f32> shares = call.take_matrix<f32>(tokens, choices);
  // A rounding error in the router would pick another expert.
  TILEWRIGHT_TRY(call.project(input, ffn.router, {logits}, {.execution = {{.fast_math = false}}}));
  RouteOptions routing = ffn.routing;
  routing.context = call.context;
  TILEWRIGHT_TRY(call.run([&] { return route(logits, ids, shares, routing); }));

  FfnOptions options = ffn.options;
  options.norm = input.norm;
  options.context = call.context;
  options.residual = to.residual;
  if (ffn.shared) {
    const AnyOutput sum = call.take(tokens, to.out.columns(), DType::f32);
    TILEWRIGHT_TRY(feed_forward(call, *ffn.shared, input,
                                {sum, ffn.shared_gate ? std::nullopt : to.residual}));
    if (ffn.shared_gate) {
      const AnyOutput gate = call.take(tokens, 1, DType::f32);
      TILEWRIGHT_TRY(
          call.project(input, *ffn.shared_gate, {gate}, {.activation = Activation::sigmoid}));
      TILEWRIGHT_TRY(call.compute(sum, [&](epilogue::Program& program) {
        const auto share = program.load(gate);
        const auto gated = program.call(multiply, share, program.load(sum));
        if (to.residual) program.call(add, gated, program.load(*to.residual));
      }));
    }
    options.residual = sum;
  }
  comm::Team* const team = call.step.team;
  if (team != nullptr && team->rank() > 0) options.residual = options.down_bias = std::nullopt;
  return call.run([&] {
    TILEWRIGHT_TRY(moe(input.x, ffn.experts, ids, shares, to.out, options));
    return team != nullptr ? dist::all_reduce(*team, to.out, to.out, call.context) : Status();
  });
}

}  // namespace tilewright::ops::detail
