// matmul, pack and linear.

#include <nanobind/stl/string_view.h>

#include "call.hpp"
#include "choices.hpp"
#include "module.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;

/// An operand that may be a tuple of two, for two products.
struct OneOrTwo {
  nb::handle first;
  nb::handle second;

  OneOrTwo(nb::handle operand, std::string_view name, nb::handle epilogue) : first(operand) {
    if (!nb::isinstance<nb::tuple>(operand)) return;
    if (nb::len(operand) != 2 || epilogue.is_none()) {
      raise(invalid_value(
          name,
          " is a tuple; it must hold two operands, and an epilogue must combine their products"));
    }
    first = PyTuple_GET_ITEM(operand.ptr(), 0);
    second = PyTuple_GET_ITEM(operand.ptr(), 1);
  }

  int count() const { return second.is_valid() ? 2 : 1; }
};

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
  const AnyArray left = call.array(a, "a");
  const AnyArray right = call.array(operands.first, "b");
  const ops::MatmulOptions options{
      .c = call.optional_array(c, "c"),
      .alpha = number_argument(alpha, "alpha"),
      .beta = number_argument(beta, "beta"),
      .bias = call.optional_array(bias, "bias"),
      .activation = activation_of(activation),
      .epilogue = call.program(epilogue, operands.count()),
      .second_b = operands.count() == 2
                      ? std::optional<AnyArray>(call.array(operands.second, "the second b"))
                      : std::nullopt,
      .execution = {.choice = chosen.choice()}};
  const ArrayLayout shape = unwrap(ops::matmul_shape(left.layout(), right.layout()));
  return Output(a, left.dtype(), shape, out, out_dtype).fill([&](const AnyOutput& result) {
    return ops::matmul(left, right, result, options);
  });
}

nb::object linear(nb::handle x, nb::handle w, nb::handle bias, nb::handle activation,
                  nb::handle residual, nb::handle activations, nb::handle epilogue, nb::handle out,
                  nb::handle out_dtype, nb::handle schedule, nb::handle pipeline, nb::handle tile,
                  nb::handle swizzle, nb::handle workers, nb::handle stages) {
  const ChoiceArguments chosen{schedule, pipeline, tile, swizzle, workers, stages};
  if (const auto mode = string_argument(activations, "activations");
      mode != "auto" && mode != "float") {
    raise(invalid_value("activations is '", mode,
                        "'; with floating-point weights it must be auto or float"));
  }
  Call call;
  const OneOrTwo operands(w, "w", epilogue);
  const AnyArray input = call.array(x, "x");
  const ops::LinearWeights weights = call.weights(operands.first, "w");
  const ops::LinearOptions options{
      .bias = call.optional_array(bias, "bias"),
      .activation = activation_of(activation),
      .residual = call.optional_array(residual, "residual"),
      .epilogue = call.program(epilogue, operands.count()),
      .second_w = operands.count() == 2
                      ? std::optional(call.weights(operands.second, "the second w"))
                      : std::nullopt,
      .execution = {.choice = chosen.choice()}};
  const ArrayLayout shape = unwrap(ops::linear_shape(input.layout(), weights.layout()));
  return Output(x, input.dtype(), shape, out, out_dtype).fill([&](const AnyOutput& result) {
    return ops::linear(input, weights, result, options);
  });
}

ops::Weights pack(nb::handle weight) {
  const BorrowedArray source = borrow(weight, "weight", Access::copy);
  return unwrap(without_gil([&] { return ops::pack(source.view); }));
}

/// A new float32 NumPy array of `count` rows, which `fill` writes.
template <class Fill>
nb::object unpacked(const ops::Weights& weights, Index count, const Fill& fill) {
  BorrowedArray result =
      new_array(nb::none(), ArrayLayout(std::array{count, weights.k()}), DType::f32);
  check(without_gil(
      [&] { return fill(row_major(static_cast<f32*>(result.view.data()), count, weights.k())); }));
  return std::move(result.owner);
}

nb::object dequantize(const ops::Weights& weights) {
  return unpacked(weights, weights.n(),
                  [&](const Matrix<f32>& out) { return weights.dequantize(out); });
}

nb::object rows(const ops::Weights& weights, nb::handle ids) {
  const Indices indices = read_indices(ids, "ids");
  const nb::object flat =
      unpacked(weights, std::ssize(indices.values),
               [&](const Matrix<f32>& out) { return weights.rows(indices.values, out); });
  return flat.attr("reshape")(indices.shape + nb::make_tuple(weights.k()));
}

nb::tuple shape_of(const ops::Weights& weights) { return nb::make_tuple(weights.n(), weights.k()); }

}  // namespace

void bind_products(nb::module_& module) {
  nb::class_<ops::Weights>(module, "PackedWeights",
                           "Weights laid out for `linear`. `pack` makes them.")
      .def_prop_ro("shape", &shape_of, "(N, K)")
      .def_prop_ro("nbytes", &ops::Weights::bytes, "The memory that they take.")
      .def_prop_ro(
          "dtype", [](const ops::Weights& weights) { return name_of(weights.dtype()); },
          "'f32', 'f16' or 'bf16'.")
      .def("dequantize", &dequantize, "The weights, as a float32 NumPy array.")
      .def("rows", &rows, "ids"_a, "The rows that `ids` name, as a float32 NumPy array.")
      // They never change, so a copy of a model can share them.
      .def("__copy__", [](const nb::object& self) { return self; })
      .def("__deepcopy__", [](const nb::object& self, nb::handle /*memo*/) { return self; })
      .def("__repr__", [](const ops::Weights& weights) {
        return nb::str("PackedWeights(shape={}, dtype={!r})")
            .format(shape_of(weights), name_of(weights.dtype()));
      });

  module.def(
      "_dtype_name", [](nb::handle dtype) { return name_of(parse_dtype(dtype)); },
      "dtype"_a.none());

  module.def("pack", &pack, "weight"_a.none(),
             "Lays a [N, K] weight out for `linear`, in its own type. The array is not kept.");

  def_with_choice(
      module, "matmul", &matmul,
      "activation(alpha * a @ b + beta * c + bias), summed in float32.\n\n"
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
      "tuple of two, it gets both products.",
      "x"_a.none(), "w"_a.none(), "bias"_a = nb::none(), nb::kw_only(), "activation"_a = nb::none(),
      "residual"_a = nb::none(), "activations"_a.none() = "auto", "epilogue"_a = nb::none(),
      "out"_a = nb::none(), "out_dtype"_a = nb::none());
}

}  // namespace tilewright::python
