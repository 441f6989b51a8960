// The bindings of matmul and linear.

#include <nanobind/stl/string_view.h>

#include "call.hpp"
#include "choices.hpp"
#include "module.hpp"
#include "tensors.hpp"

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

std::optional<ops::Requantization> requantization_of(nb::handle scale, nb::handle zero_point) {
  if (scale.is_none() && zero_point.is_none()) return std::nullopt;
  return {{number_argument(scale, "out_scale"),
           zero_point.is_none() ? 0 : integer_argument(zero_point, "out_zero_point")}};
}

/// Converts `x` if it is a tilewright.QuantizedActivations, and otherwise returns nothing.
std::optional<QuantizedActivations> quantized_activations(Call& call, nb::handle x) {
  if (PyObject_CheckBuffer(x.ptr()) != 0 || is_tensor(x) || !nb::hasattr(x, "zero_points"))
    return std::nullopt;
  QuantizedActivations result{
      call.array(x.attr("values"), "x's values", Access::read, Kinds::bytes),
      call.array(x.attr("scales"), "x's scales")};
  if (const nb::object zeros = x.attr("zero_points"); !zeros.is_none())
    result.zero_points = call.array(zeros, "x's zero points", Access::read, Kinds::integers);
  if (const nb::object size = x.attr("group_size"); !size.is_none())
    result.group_size = integer_argument(size, "group_size");
  return result;
}

nb::object linear(nb::handle x, nb::handle w, nb::handle bias, nb::handle activation,
                  nb::handle residual, nb::handle activations, nb::handle epilogue, nb::handle out,
                  nb::handle out_dtype, nb::handle out_scale, nb::handle out_zero_point,
                  nb::handle norm, nb::handle lora, nb::handle schedule, nb::handle pipeline,
                  nb::handle tile, nb::handle swizzle, nb::handle workers, nb::handle stages) {
  const ChoiceArguments chosen{schedule, pipeline, tile, swizzle, workers, stages};
  Call call;
  const OneOrTwo operands(w, "w", epilogue);
  const std::optional<QuantizedActivations> bytes = quantized_activations(call, x);
  const AnyArray input = bytes ? bytes->values : AnyArray(call.array(x, "x"));
  const ops::LinearWeights weights = call.weights(operands.first, "w");
  const ops::LinearOptions options{
      .bias = call.optional_array(bias, "bias"),
      .activation = activation_of(activation),
      .residual = call.optional_array(residual, "residual"),
      .epilogue = call.program(epilogue, operands.count()),
      .second_w = operands.count() == 2
                      ? std::optional(call.weights(operands.second, "the second w"))
                      : std::nullopt,
      .execution = {.choice = chosen.choice()},
      .activations =
          unwrap(ops::parse_activation_format(string_argument(activations, "activations"))),
      .requantization = requantization_of(out_scale, out_zero_point),
      .norm = call.norm(norm),
      .lora = lora_of(call, lora)};
  const ArrayLayout shape = unwrap(ops::linear_shape(input.layout(), weights.layout()));
  const nb::object like = bytes ? x.attr("values") : nb::borrow(x);
  const DType dtype = options.requantization ? DType::i8 : bytes ? DType::f32 : input.dtype();
  return Output(like, dtype, shape, out, out_dtype, Kinds::floats_or_bytes)
      .fill([&](const AnyOutput& result) {
        return bytes ? ops::quantized_linear(*bytes, weights, result, options)
                     : ops::linear(input, weights, result, options);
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
