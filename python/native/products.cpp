// The bindings of matmul and linear.

#include <nanobind/stl/string_view.h>

#include "linear.hpp"
#include "module.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;

nb::object matmul(nb::handle a, nb::handle b, nb::handle c, nb::handle alpha, nb::handle beta,
                  nb::handle bias, nb::handle activation, nb::handle epilogue, nb::handle out,
                  nb::handle out_dtype, nb::handle schedule, nb::handle pipeline, nb::handle tile,
                  nb::handle swizzle, nb::handle workers, nb::handle stages) {
  const ChoiceArguments chosen{schedule, pipeline, tile, swizzle, workers, stages};
  Call call;
  const OneOrTwo operands(b, "b", epilogue);
  if (nb::isinstance<ops::Weights>(operands.first)) {
    raise(invalid_type("b is packed weights; pass those to linear"));
  }
  const AnyArray left = call.array(a, "a", Access::read, Kinds::floats_or_bytes);
  const AnyArray right = call.array(operands.first, "b", Access::read, Kinds::floats_or_bytes);
  const bool integers = is_byte(left.dtype());
  if (integers) call.admit_integer_terms();
  const ops::MatmulOptions options{
      .c = call.optional_array(c, "c"),
      .alpha = number_argument(alpha, "alpha"),
      .beta = number_argument(beta, "beta"),
      .bias = call.optional_array(bias, "bias"),
      .activation = activation_of(activation),
      .epilogue = call.program(epilogue, operands.count()),
      .second_b = operands.count() == 2
                      ? std::optional<AnyArray>(call.array(operands.second, "the second b",
                                                           Access::read, Kinds::floats_or_bytes))
                      : std::nullopt,
      .execution = {.choice = chosen.choice()}};
  const ArrayLayout shape = unwrap(ops::matmul_shape(left.layout(), right.layout()));
  return Output(a, ops::matmul_dtype(left.dtype(), options), shape, out, out_dtype,
                integers ? Kinds::numbers : Kinds::floats)
      .fill([&](const AnyOutput& result) { return ops::matmul(left, right, result, options); });
}

nb::object linear(nb::handle x, nb::handle w, nb::handle bias, nb::handle activation,
                  nb::handle residual, nb::handle activations, nb::handle epilogue, nb::handle out,
                  nb::handle out_dtype, nb::handle out_scale, nb::handle out_zero_point,
                  nb::handle norm, nb::handle lora, nb::handle schedule, nb::handle pipeline,
                  nb::handle tile, nb::handle swizzle, nb::handle workers, nb::handle stages) {
  const ChoiceArguments chosen{schedule, pipeline, tile, swizzle, workers, stages};
  LinearArguments given(x, w, bias, activation, residual, activations, epilogue, out_scale,
                        out_zero_point, norm, lora);
  given.options.execution.choice = chosen.choice();
  return given.output(x, out, out_dtype).fill([&](const AnyOutput& result) {
    return given.bytes ? ops::quantized_linear(*given.bytes, given.weights, result, given.options)
                       : ops::linear(given.input, given.weights, result, given.options);
  });
}

}  // namespace

void bind_products(nb::module_& module) {
  module.def(
      "_dtype_name", [](nb::handle dtype) { return name_of(parse_dtype(dtype)); },
      "dtype"_a.none());

  def_with_choice(
      module, "matmul", &matmul,
      "activation(alpha * a @ b + beta * c + bias), summed in float32.\n\n"
      "Operands of int8 or uint8 are summed in int32, and give that unless a term needs floats.\n"
      "Batches and vectors are as in numpy.matmul. `epilogue` is a function written with\n"
      "`tilewright.expr`, which is fused and applied last. If `b` is a tuple of two, it\n"
      "gets both products. The arguments from `schedule` on are as in `explain`.",
      "a"_a.none(), "b"_a.none(), nb::kw_only(), "c"_a = nb::none(), "alpha"_a.none() = 1.0,
      "beta"_a.none() = 1.0, "bias"_a = nb::none(), "activation"_a = nb::none(),
      "epilogue"_a = nb::none(), "out"_a = nb::none(), "out_dtype"_a = nb::none());

  def_with_choice(
      module, "linear", &linear,
      "activation(x @ w.T + bias) + residual, summed in float32.\n\n"
      "`w` is [N, K], packed or a plain array. `epilogue` is as in `matmul`; if `w` is a\n"
      "tuple of two, it gets both products. `norm`, an RMSNorm or a LayerNorm, applies to x.\n"
      "`lora=(a, b, scale)` adds scale * (x @ a.T) @ b.T to the product, in the same launch.\n\n"
      "With quantised weights, `activations` is 'float' to keep x as it is, 'int8' or 'int4' to\n"
      "quantise it, or 'auto' for the format's usual choice; or x is QuantizedActivations. With\n"
      "`out_scale`, the result is round(y / out_scale) + out_zero_point, in int8 or uint8.",
      "x"_a.none(), "w"_a.none(), "bias"_a = nb::none(), nb::kw_only(), "activation"_a = nb::none(),
      "residual"_a = nb::none(), "activations"_a.none() = "auto", "epilogue"_a = nb::none(),
      "out"_a = nb::none(), "out_dtype"_a = nb::none(), "out_scale"_a = nb::none(),
      "out_zero_point"_a = nb::none(), "norm"_a = nb::none(), "lora"_a = nb::none());
}

}  // namespace tilewright::python
