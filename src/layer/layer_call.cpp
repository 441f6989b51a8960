#include "layer_call.hpp"

#include "../products/lora.hpp"
#include "../products/program_builder.hpp"
#include "tilewright/ops/dist.hpp"

namespace tilewright::ops::detail {

Status LayerCall::project(const LayerInput& input, const Projection& projection,
                          const LayerOutput& to, LinearOptions options) const {
  if (!runs_) {
    const ArrayLayout shape = projection.weights.layout();
    if (shape.rank() != 2 || outputs_of(projection) != to.out.columns() ||
        inputs_of(projection) != input.x.columns()) {
      return invalid_value("a projection has shape ", shape.shape_text(), "; it must be [",
                           to.out.columns(), ", ", input.x.columns(), "]");
    }
    if (projection.bias)
      TILEWRIGHT_TRY(
          tilewright::detail::check_vector("a bias", *projection.bias, to.out.columns()));
    if (projection.lora) TILEWRIGHT_TRY(check_lora_shapes(*projection.lora, input.x, to.out));
    return input.norm ? input.norm->check(input.x, to.out) : Status();
  }
  if (!options.second_w) options.bias = projection.bias;  // A pair's epilogue has both biases.
  options.lora = projection.lora;
  options.norm = input.norm;
  options.residual = to.residual;
  const std::optional<bool> fast_math = options.execution.context.fast_math;
  options.execution.context = context;
  if (fast_math) options.execution.context.fast_math = fast_math;
  return linear(input.x, projection.weights, to.out, options);
}

Status LayerCall::project_and_sum_ranks(const AnyArray& x, const Projection& projection,
                                        const LayerOutput& to) const {
  if (step.team == nullptr) return project({x}, projection, to);
  if (projection.lora) return invalid_value("a layer that is divided among ranks takes no LoRA");
  if (!runs_) return project({x}, projection, to);
  return dist::matmul_all_reduce(
      *step.team, x, projection.weights, to.out,
      {.bias = projection.bias, .residual = to.residual, .execution = {context}});
}

Result<AnyOutput> LayerCall::project(const LayerInput& input, Projections projections) {
  Index width = 0;
  for (const Projection& own : projections) width += outputs_of(own);
  const AnyOutput all = take(input.x.rows(), width);
  Columns parts(all);
  for (const Projection& own : projections)
    TILEWRIGHT_TRY(project(input, own, {parts.take(outputs_of(own))}));
  return all;
}

Status LayerCall::apply_gate(const AnyArray& gate, Activation activation, const AnyArray& values,
                             const AnyOutput& out) const {
  return compute(out, [&](epilogue::Program& program) {
    const auto factor = activated(program, program.load(gate), activation);
    program.call(multiply, factor, program.load(values));
  });
}

}  // namespace tilewright::ops::detail
