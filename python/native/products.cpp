// matmul, pack and linear.

#include <nanobind/stl/string_view.h>

#include "arrays.hpp"
#include "module.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using epilogue::Program;

/// Turns one call's arguments into the operators' types, and keeps them alive meanwhile.
class Call {
 public:
  AnyOutput array(nb::handle object, std::string_view name, Access access = Access::read) {
    BorrowedArray borrowed = borrow(object, name, access);
    if (count_ == owners_.size()) {
      raise(invalid_value("the epilogue has more than ", Program::max_operands, " arrays"));
    }
    owners_[count_++] = std::move(borrowed.owner);
    return borrowed.view;
  }

  std::optional<AnyArray> optional_array(nb::handle object, std::string_view name) {
    if (object.is_none()) return std::nullopt;
    return array(object, name);
  }

  ops::LinearWeights weights(nb::handle object, std::string_view name) {
    if (nb::isinstance<ops::Weights>(object)) return nb::cast<const ops::Weights&>(object);
    return AnyArray(array(object, name));
  }

  /// Traces an `epilogue` argument. Null if there is none.
  const Program* program(nb::handle function, int products) {
    if (function.is_none()) return nullptr;
    const nb::object steps =
        nb::module_::import_("tilewright._tracing").attr("trace")(function, products);
    std::vector<Program::Value> values;
    for (const nb::handle step : steps) {
      std::vector<Program::Value> inputs;
      for (const nb::handle input : step[1])
        inputs.push_back(values.at(nb::cast<std::size_t>(input)));
      values.push_back(add_step(text_of(step[0]), inputs, step[2]));
      check(program_.status());
    }
    return &program_;
  }

  /// Runs `operate` on `out`, or else on a new array of the same kind as `first`.
  template <class Operate>
  nb::object finish(nb::handle first, DType first_type, const ArrayLayout& shape, nb::handle out,
                    nb::handle out_dtype, const Operate& operate) {
    const DType dtype = out_dtype.is_none() ? first_type : parse_dtype(out_dtype, "out_dtype");
    if (out.is_none()) {
      BorrowedArray result = new_array(first, shape, dtype);
      check(without_gil([&] { return operate(result.view); }));
      return as_result(first, std::move(result));
    }
    const AnyOutput view = array(out, "out", Access::write);
    if (!out_dtype.is_none() && view.dtype() != dtype) {
      raise(invalid_type("out is ", name_of(view.dtype()), "; it must be ", name_of(dtype),
                         " as out_dtype says"));
    }
    check(without_gil([&] { return operate(view); }));
    return nb::borrow(out);
  }

 private:
  Program::Value add_step(std::string_view operation, std::span<const Program::Value> inputs,
                          nb::handle payload) {
    constexpr std::string_view loaded = "an array in the epilogue";
    constexpr std::string_view stored = "the array that the epilogue stores to";
    if (operation == "accumulator") return program_.accumulator(nb::cast<int>(payload));
    if (operation == "scalar") return program_.scalar(static_cast<f32>(nb::cast<double>(payload)));
    if (operation == "load") return program_.load(array(payload, loaded), loaded);
    if (operation == "store")
      return program_.store(inputs[0], array(payload, stored, Access::write), stored);
    return program_.call(operation, inputs);
  }

  Program program_;
  std::array<nb::object, Program::max_operands + 8> owners_;
  std::size_t count_ = 0;
};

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

ops::Activation activation_of(nb::handle name) {
  if (name.is_none()) return ops::Activation::none;
  return unwrap(ops::parse_activation(string_argument(name, "activation")));
}

nb::object matmul(nb::handle a, nb::handle b, nb::handle c, nb::handle alpha, nb::handle beta,
                  nb::handle bias, nb::handle activation, nb::handle epilogue, nb::handle schedule,
                  nb::handle pipeline, nb::handle out, nb::handle out_dtype) {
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
      .execution = {.schedule = string_argument(schedule, "schedule"),
                    .pipeline = string_argument(pipeline, "pipeline")}};
  return call.finish(
      a, left.dtype(), unwrap(ops::matmul_shape(left.layout(), right.layout())), out, out_dtype,
      [&](const AnyOutput& result) { return ops::matmul(left, right, result, options); });
}

nb::object linear(nb::handle x, nb::handle w, nb::handle bias, nb::handle activation,
                  nb::handle residual, nb::handle activations, nb::handle epilogue, nb::handle out,
                  nb::handle out_dtype) {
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
                      : std::nullopt};
  return call.finish(
      x, input.dtype(), unwrap(ops::linear_shape(input.layout(), weights.layout())), out, out_dtype,
      [&](const AnyOutput& result) { return ops::linear(input, weights, result, options); });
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

  module.def("matmul", &matmul, "a"_a.none(), "b"_a.none(), nb::kw_only(), "c"_a = nb::none(),
             "alpha"_a.none() = 1.0, "beta"_a.none() = 1.0, "bias"_a = nb::none(),
             "activation"_a = nb::none(), "epilogue"_a = nb::none(), "schedule"_a.none() = "auto",
             "pipeline"_a.none() = "auto", "out"_a = nb::none(), "out_dtype"_a = nb::none(),
             "activation(alpha * a @ b + beta * c + bias), summed in float32.\n\n"
             "Batches and vectors are as in numpy.matmul. `epilogue` is a function written with\n"
             "`tilewright.expr`, which is fused and applied last. If `b` is a tuple of two, it\n"
             "gets both products.");

  module.def("linear", &linear, "x"_a.none(), "w"_a.none(), "bias"_a = nb::none(), nb::kw_only(),
             "activation"_a = nb::none(), "residual"_a = nb::none(),
             "activations"_a.none() = "auto", "epilogue"_a = nb::none(), "out"_a = nb::none(),
             "out_dtype"_a = nb::none(),
             "activation(x @ w.T + bias) + residual, summed in float32.\n\n"
             "`w` is [N, K], packed or a plain array. `epilogue` is as in `matmul`; if `w` is a\n"
             "tuple of two, it gets both products.");
}

}  // namespace tilewright::python
