#pragma once

#include <forward_list>

#include "graph.hpp"
#include "tilewright/ops/matmul.hpp"

// What the bindings of the operators share.

namespace tilewright::python {

/// Turns one call's arguments into the operators' types, and keeps them alive meanwhile.
class Call {
  using Program = epilogue::Program;

 public:
  AnyOutput array(nb::handle object, std::string_view name, Access access = Access::read,
                  Kinds kinds = Kinds::floats) {
    BorrowedArray borrowed = borrow(object, name, access, kinds);
    (count_ < owners_.size() ? owners_[count_++] : more_owners_.emplace_front()) =
        std::move(borrowed.owner);
    return borrowed.view;
  }

  std::optional<AnyArray> optional_array(nb::handle object, std::string_view name) {
    if (object.is_none()) return std::nullopt;
    return array(object, name, Access::read, terms_);
  }

  /// Lets `optional_array` and the epilogue take integers.
  void admit_integer_terms() { terms_ = Kinds::numbers; }

  ops::LinearWeights weights(nb::handle object, std::string_view name) {
    if (nb::isinstance<ops::Weights>(object)) return nb::cast<const ops::Weights&>(object);
    return AnyArray(array(object, name));
  }

  /// Converts None, a tilewright.RMSNorm or a tilewright.LayerNorm.
  std::optional<Norm> norm(nb::handle object) {
    if (object.is_none()) return std::nullopt;
    if (!nb::hasattr(object, "_centres")) {
      raise(invalid_type("norm is of type ", class_name(object),
                         "; it must be a tilewright.RMSNorm or LayerNorm"));
    }
    return Norm{nb::cast<bool>(object.attr("_centres")) ? NormKind::layer : NormKind::rms,
                optional_array(object.attr("weight"), "the norm's weight"),
                optional_array(object.attr("bias"), "the norm's bias"),
                number_argument(object.attr("eps"), "eps"),
                nb::cast<bool>(object.attr("_zero_centred"))};
  }

  const Indices& indices(nb::handle object, std::string_view name) {
    if (recording_graph() != nullptr) return watch_indices(object, name);
    return indices_.emplace_front(read_indices(object, name));
  }

  std::span<const Index> index_vector(nb::handle object, std::string_view name) {
    return ranked(object, name, 1).values;
  }

  Matrix<const Index> index_matrix(nb::handle object, std::string_view name) {
    const auto& [values, shape] = ranked(object, name, 2);
    return row_major(values.data(), nb::cast<Index>(shape[0]), nb::cast<Index>(shape[1]));
  }

  /// Traces an `epilogue` argument into a Program. It returns null for None.
  const Program* program(nb::handle function, int products) {
    if (function.is_none()) return nullptr;
    const nb::object steps =
        nb::module_::import_("tilewright._ops.tracing").attr("trace")(function, products);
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

 private:
  const Indices& ranked(nb::handle object, std::string_view name, std::size_t rank) {
    const Indices& read = indices(object, name);
    if (nb::len(read.shape) == rank) return read;
    raise(invalid_value(name, " has shape ", text_of(read.shape), "; it must be a ",
                        rank == 1 ? "vector" : "matrix"));
  }

  Program::Value add_step(std::string_view operation, std::span<const Program::Value> inputs,
                          nb::handle payload) {
    constexpr std::string_view loaded = "an array in the epilogue";
    constexpr std::string_view stored = "the array that the epilogue stores to";
    if (operation == "accumulator") return program_.accumulator(nb::cast<int>(payload));
    if (operation == "scalar") return program_.scalar(static_cast<f32>(nb::cast<double>(payload)));
    if (operation == "load")
      return program_.load(array(payload, loaded, Access::read, terms_), loaded);
    if (operation == "store")
      return program_.store(inputs[0], array(payload, stored, Access::write, terms_), stored);
    if (operation == "reduce") {
      constexpr std::string_view reduced = "a reduction's output";
      return program_.reduce(inputs[0], array(payload[0], reduced, Access::write),
                             static_cast<epilogue::Reduction>(nb::cast<int>(payload[1])), reduced);
    }
    return program_.call(operation, inputs);
  }

  Kinds terms_ = Kinds::floats;
  Program program_;
  std::array<nb::object, 16> owners_;  // A small call allocates nothing.
  std::forward_list<nb::object> more_owners_;
  std::forward_list<Indices> indices_;
  std::size_t count_ = 0;
};

/// An operand that may be a tuple of two, for two products.
struct OneOrTwo {
  nb::handle first;
  nb::handle second;

  OneOrTwo(nb::handle operand, std::string_view name, nb::handle epilogue,
           std::string_view epilogue_name = "an epilogue")
      : first(operand) {
    if (!nb::isinstance<nb::tuple>(operand)) return;
    if (nb::len(operand) != 2 || epilogue.is_none()) {
      raise(invalid_value(name, " is a tuple; it must hold two operands, and ", epilogue_name,
                          " must combine their products"));
    }
    first = PyTuple_GET_ITEM(operand.ptr(), 0);
    second = PyTuple_GET_ITEM(operand.ptr(), 1);
  }

  int count() const { return second.is_valid() ? 2 : 1; }
};

/// Where a result goes: into `out`, or else into a new array of the same kind as `first`.
class Output {
 public:
  Output(nb::handle first, DType first_type, const ArrayLayout& shape, nb::handle out,
         nb::handle out_dtype, Kinds kinds = Kinds::floats, std::string_view name = "out")
      : first_(first), out_(out) {
    const DType dtype =
        out_dtype.is_none() ? first_type : parse_dtype(out_dtype, "out_dtype", kinds);
    array_ =
        out.is_none() ? new_array(first, shape, dtype) : borrow(out, name, Access::write, kinds);
    if (!out_dtype.is_none() && view().dtype() != dtype) {
      raise(invalid_type("out is ", name_of(view().dtype()), "; it must be ", name_of(dtype),
                         " as out_dtype says"));
    }
  }

  const AnyOutput& view() const { return array_.view; }

  /// Returns the Python result. Call it once the output has been written.
  nb::object result() && {
    return out_.is_none() ? as_result(first_, std::move(array_)) : nb::borrow(out_);
  }

  /// Runs or records `operate(view())`, and returns the result that it writes.
  template <class Operate>
  nb::object fill(const Operate& operate) && {
    run_or_record([&] { return operate(view()); });
    return std::move(*this).result();
  }

 private:
  nb::handle first_;
  nb::handle out_;
  BorrowedArray array_;
};

inline std::optional<ops::Lora> lora_of(Call& call, nb::handle lora) {
  if (lora.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::tuple>(lora))
    raise(invalid_type("lora is of type ", class_name(lora), "; it must be a tuple (a, b, scale)"));
  if (nb::len(lora) != 3)
    raise(invalid_value("lora has ", nb::len(lora), " items; it must be (a, b, scale)"));
  const auto item = [&](int number) { return PyTuple_GET_ITEM(lora.ptr(), number); };
  return {{call.weights(item(0), "lora's a"), call.weights(item(1), "lora's b"),
           number_argument(item(2), "lora's scale")}};
}

/// Views a convolution's weight as [channels, taps]. A depthwise nn.Conv1d has [channels, 1, taps].
inline AnyArray taps_of(const AnyArray& weight) {
  const ArrayLayout& shape = weight.layout();
  return shape.rank() == 3 && shape.extent(1) == 1 ? weight.with_layout(shape.without_axis(1))
                                                   : weight;
}

inline ops::Activation activation_of(nb::handle name) {
  if (name.is_none()) return ops::Activation::none;
  return unwrap(ops::parse_activation(string_argument(name, "activation")));
}

}  // namespace tilewright::python
