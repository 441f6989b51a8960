#pragma once

#include "call.hpp"
#include "choices.hpp"
#include "tensors.hpp"

// The arguments that `linear` has on a CPU and on a chip.

namespace tilewright::python {

inline std::optional<ops::Requantization> requantization_of(nb::handle scale,
                                                            nb::handle zero_point) {
  if (scale.is_none() && zero_point.is_none()) return std::nullopt;
  return {{number_argument(scale, "out_scale"),
           zero_point.is_none() ? 0 : integer_argument(zero_point, "out_zero_point")}};
}

/// Converts `x` if it is a tilewright.QuantizedActivations, and otherwise returns nothing.
inline std::optional<QuantizedActivations> quantized_activations(Call& call, nb::handle x) {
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

struct LinearArguments {
  Call call;
  OneOrTwo operands;
  std::optional<QuantizedActivations> bytes;
  AnyArray input;
  ops::LinearWeights weights;
  ops::LinearOptions options;

  LinearArguments(nb::handle x, nb::handle w, nb::handle bias, nb::handle activation,
                  nb::handle residual, nb::handle activations, nb::handle epilogue,
                  nb::handle out_scale, nb::handle out_zero_point, nb::handle norm, nb::handle lora)
      : operands(w, "w", epilogue),
        bytes(quantized_activations(call, x)),
        input(bytes ? bytes->values : AnyArray(call.array(x, "x"))),
        weights(call.weights(operands.first, "w")),
        options{.bias = call.optional_array(bias, "bias"),
                .activation = activation_of(activation),
                .residual = call.optional_array(residual, "residual"),
                .epilogue = call.program(epilogue, operands.count()),
                .second_w = operands.count() == 2
                                ? std::optional(call.weights(operands.second, "the second w"))
                                : std::nullopt,
                .activations = unwrap(
                    ops::parse_activation_format(string_argument(activations, "activations"))),
                .requantization = requantization_of(out_scale, out_zero_point),
                .norm = call.norm(norm),
                .lora = lora_of(call, lora)} {}

  Output output(nb::handle x, nb::handle out, nb::handle out_dtype) {
    const ArrayLayout shape = unwrap(ops::linear_shape(input.layout(), weights.layout()));
    like_ = bytes ? x.attr("values") : nb::borrow(x);
    const DType dtype = options.requantization ? DType::i8 : bytes ? DType::f32 : input.dtype();
    return {like_, dtype, shape, out, out_dtype, Kinds::floats_or_bytes};
  }

 private:
  nb::object like_;
};

}  // namespace tilewright::python
