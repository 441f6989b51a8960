#include "../recording.hpp"
#include "any_gemm.hpp"
#include "linear_call.hpp"
#include "lora.hpp"
#include "program_builder.hpp"

namespace tilewright::ops {
namespace {

using detail::ProductCall;
using tilewright::detail::check_array;
using tilewright::detail::check_disjoint;
using tilewright::detail::Kinds;

const QuantizedWeights* quantized(const LinearWeights& w) {
  return w.packed() != nullptr ? w.packed()->quantized() : nullptr;
}

Status check_second(const LinearWeights& w, const LinearWeights& second) {
  if ((second.packed() == nullptr) != (w.packed() == nullptr))
    return invalid_type("one w is packed and the other is not; pack both or neither");
  const auto format = [](const LinearWeights& own) {
    return own.packed() != nullptr ? own.packed()->format() : name_of(own.dtype());
  };
  return detail::check_pair("w", format(w), w.layout(), format(second), second.layout());
}

Status add_requantization(epilogue::Program& program, const std::optional<Requantization>& asked,
                          DType out) {
  if (!asked)
    return is_element(out)
               ? Status()
               : invalid_type(
                     "out is ", name_of(out),
                     "; it must be f32, f16 or bf16, unless it is requantised with out_scale");
  TILEWRIGHT_TRY(tilewright::detail::check_type("with out_scale, out", out, Kinds::bytes));
  if (!(asked->scale > 0) || !std::isfinite(asked->scale))
    return invalid_value("out_scale is ", std::to_string(asked->scale),
                         "; it must be positive and finite");
  const Index lowest = out == DType::i8 ? -128 : 0;
  if (asked->zero_point < lowest || asked->zero_point > lowest + 255) {
    return invalid_value("out_zero_point is ", asked->zero_point, "; it must be from ", lowest,
                         " to ", lowest + 255);
  }
  epilogue::Program last;
  const auto result = last.accumulator();
  const auto code =
      last.call(round_to_integer, last.call(divide, result, last.scalar(asked->scale)));
  last.call(add, code, last.scalar(static_cast<f32>(asked->zero_point)));
  program.then(last);
  return {};
}

/// Multiplies by quantised weights. `x` is a Left or QuantizedActivations.
Status run_quantized(const auto& x, const ProductCall& call, const QuantizedWeights& w,
                     ActivationFormat activations, const LinearOptions& options) {
  const Result<QuantizedWeights> first = w.with_activations(activations);
  TILEWRIGHT_TRY(first.status());
  if (!options.second_w)
    return detail::quantized_gemm(x, *first, nullptr, call.out, call.program, options.execution);
  const Result<QuantizedWeights> second =
      quantized(*options.second_w)->with_activations(activations);
  TILEWRIGHT_TRY(second.status());
  return detail::quantized_gemm(x, *first, &*second, call.out, call.program, options.execution);
}

}  // namespace

Status detail::prepare_linear(ProductCall& call, const LinearWeights& w,
                              const LinearOptions& options) {
  const Result<ArrayLayout> shape = linear_shape(call.a.layout(), w.layout());
  TILEWRIGHT_TRY(shape.status());
  if (options.second_w) TILEWRIGHT_TRY(check_second(w, *options.second_w));
  detail::kept_weights(w);
  if (options.second_w) detail::kept_weights(*options.second_w);

  detail::ProgramBuilder builder(call.program);
  builder.add_array("bias", options.bias);
  builder.activate(options.activation);
  builder.add_array("residual", options.residual);
  builder.finish_with(options.epilogue);
  if (options.requantization || !is_element(call.out.dtype()))
    TILEWRIGHT_TRY(add_requantization(call.program, options.requantization, call.out.dtype()));
  TILEWRIGHT_TRY(call.check(*shape));
  TILEWRIGHT_TRY(check_disjoint("out", call.out, "x", call.a));

  if (call.a.layout().rank() == 1) call.restore_axis(1);
  call.fold_batches();
  return {};
}

Result<ActivationFormat> parse_activation_format(std::string_view name) {
  using enum ActivationFormat;
  for (const ActivationFormat format : {automatic, floating, int8, int4}) {
    if (name == name_of(format)) return format;
  }
  return invalid_value("activations is '", name, "'; it must be auto, float, int8 or int4");
}

Result<ArrayLayout> linear_shape(const ArrayLayout& x, const ArrayLayout& w) {
  TILEWRIGHT_TRY(detail::check_rank("x", x));
  if (w.rank() != 2) return invalid_value("w has shape ", w.shape_text(), "; it must be [N, K]");
  if (x.extent(0) != w.extent(0)) {
    return invalid_value("x has shape ", x.shape_text(), " and w has shape ", w.shape_text(),
                         "; their last sizes, ", x.extent(0), " and ", w.extent(0),
                         ", must be equal");
  }
  return tilewright::detail::contiguous_layout(
      x.rank(), [&](int axis) { return axis == 0 ? w.extent(1) : x.extent(axis); });
}

Status linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
              const LinearOptions& options) {
  TILEWRIGHT_TRY(check_array("x", x));
  ProductCall call(x, out);
  TILEWRIGHT_TRY(detail::prepare_linear(call, w, options));
  if (options.lora) return detail::lora_linear(call.a, w, call.out, call.program, options);
  const detail::Left a = tilewright::detail::with_norm(call.a, options.norm);
  if (quantized(w) != nullptr)
    return run_quantized(a, call, *quantized(w), options.activations, options);
  if (options.activations != ActivationFormat::automatic &&
      options.activations != ActivationFormat::floating) {
    return invalid_value("activations is '", name_of(options.activations),
                         "'; with floating-point weights it must be auto or float");
  }

  const std::optional<LinearWeights>& second = options.second_w;
  if (w.packed() != nullptr) {
    return detail::any_gemm(a, *w.packed(), second ? second->packed() : nullptr, call.out,
                            call.program, options.execution);
  }
  TILEWRIGHT_TRY(check_array("w", w.plain()));
  TILEWRIGHT_TRY(check_disjoint("out", out, "w", w.plain()));
  const AnyArray second_b = second ? second->plain().transposed() : AnyArray();
  return detail::any_gemm(a, w.plain().transposed(), second ? &second_b : nullptr, call.out,
                          call.program, options.execution);
}

Status quantized_linear(const QuantizedActivations& x, const LinearWeights& w, const AnyOutput& out,
                        const LinearOptions& options) {
  TILEWRIGHT_TRY(tilewright::detail::check_row_scales(x.values, tilewright::detail::scales_of(x)));
  if (quantized(w) == nullptr)
    return invalid_type("w is ", name_of(w.dtype()), "; it must be quantised, as x is");
  if (options.activations != ActivationFormat::automatic)
    return invalid_value("x is quantised already; activations must be auto");

  if (options.norm || options.lora)
    return invalid_value("x is quantised already; it can have no ", options.norm ? "norm" : "lora");
  ProductCall call(x.values, out);
  call.beside_a = {x.scales, x.zero_points};
  TILEWRIGHT_TRY(detail::prepare_linear(call, w, options));
  const QuantizedActivations folded{call.a, *call.beside_a[0], call.beside_a[1], x.group_size};
  return run_quantized(folded, call, *quantized(w), ActivationFormat::floating, options);
}

}  // namespace tilewright::ops
