#pragma once

#include <span>

#include "tilewright/epilogue/functions.hpp"

namespace tilewright::epilogue {

/// An epilogue put together at run time, from the same functions as a tree.
///
/// Each step gives a Value for later steps to use, and the last step's is the result. With no steps
/// the result is the product. It never allocates. A mistake in building it is kept in `status()`,
/// which an operator returns.
class Program {
 public:
  static constexpr bool writes_integers = true;

  static constexpr std::size_t max_steps = 64;
  static constexpr std::size_t max_operands = 16;

  enum class Value : std::uint8_t {};

  enum class Kind : std::uint8_t { accumulator, scalar, load, store, call, copy };

  using Inputs = std::array<Value, 3>;

  struct Step {
    Kind kind;
    std::uint8_t number;  ///< The index of the product, operand or function.
    Inputs inputs;
    f32 scalar;
  };

  Value accumulator(int product = 0) {
    if (product < 0 || product >= max_products) {
      return fail("the accumulator is number ", product, "; it must be 0 or 1");
    }
    products_ = std::max(products_, product + 1);
    return add(Kind::accumulator, static_cast<std::uint8_t>(product));
  }

  Value scalar(f32 value) { return add(Kind::scalar, 0, {}, value); }

  /// `array` broadcasts to the output's shape. Errors call it `name`, which must outlive this.
  Value load(const AnyArray& array, std::string_view name = "the loaded matrix") {
    return add(Kind::load, remember({name, array}));
  }

  /// Writes `value` to an extra output, and passes it on unrounded.
  Value store(Value value, const AnyOutput& array, std::string_view name = "the stored matrix") {
    return add(Kind::store, remember({name, array, true}), {checked(value)});
  }

  /// Reduces `value` to an extra output, as `tw::reduce` does, and passes it on.
  Value reduce(Value value, const AnyOutput& array, Reduction reduction,
               std::string_view name = "a reduction's output") {
    return add(Kind::store, remember({name, array, true, reduction}), {checked(value)});
  }

  /// Calls one of the functions in functions.hpp, such as `tw::gelu`.
  template <int Arity, class Compute, std::same_as<Value>... Values>
  Value call(const Function<Arity, Compute>& /*function*/, Values... inputs) {
    static_assert(sizeof...(Values) == Arity, "This function takes another number of inputs.");
    constexpr std::uint8_t number =
        find(std::get<Function<Arity, Compute>>(detail::functions).name);
    return add(Kind::call, number, {checked(inputs)...});
  }

  /// Calls one of the functions in functions.hpp by its name.
  Value call(std::string_view name, std::span<const Value> inputs) {
    const std::uint8_t number = find(name);
    if (number == signatures.size()) return fail("no epilogue function is called '", name, "'");
    const std::size_t arity = arity_of(number);
    if (inputs.size() != arity) {
      return fail(name, " was given ", inputs.size(), " inputs; it takes ", arity);
    }
    Inputs values{};
    for (std::size_t i = 0; i < arity; ++i) values[i] = checked(inputs[i]);
    return add(Kind::call, number, values);
  }

  /// Appends `next`, whose first accumulator stands for the result so far.
  void then(const Program& next) {
    const std::array so_far{static_cast<Value>(size_ - 1)};
    then(next, std::span(so_far).first(size_ > 0 ? 1 : 0));
  }

  /// Appends `next`, whose first accumulators stand for `values`.
  void then(const Program& next, std::span<const Value> values) {
    if (status_.ok()) status_ = next.status_;
    std::array<Value, max_steps> moved{};
    for (std::size_t i = 0; i < next.size_ && status_.ok(); ++i) {
      Step step = next.steps_[i];
      for (Value& input : step.inputs) input = moved[static_cast<std::size_t>(input)];
      if (step.kind == Kind::load || step.kind == Kind::store) {
        step.number = remember(next.operands()[step.number]);
      }
      if (step.kind == Kind::accumulator && step.number < values.size())
        step = {Kind::copy, 0, {checked(values[step.number])}, 0};
      moved[i] = add(step.kind, step.number, step.inputs, step.scalar);
    }
    products_ = std::max(products_, next.products_);
  }

  const Status& status() const { return status_; }
  int products() const { return size_ == 0 ? 1 : products_; }
  bool is_identity() const {
    return size_ == 0 || (size_ == 1 && steps_[0].kind == Kind::accumulator && products_ == 1);
  }

  /// Replaces each array's layout with `change(layout)`.
  template <class Change>
  void change_layouts(const Change& change) {
    for (Operand& operand : std::span(&operands_.array[0], operand_count_)) {
      operand.array = operand.array.with_layout(change(operand.array.layout()));
    }
  }

  std::span<const Step> steps() const { return {steps_.data(), size_}; }
  static constexpr std::size_t arity_of(std::uint8_t function) {
    return static_cast<std::size_t>(signatures[function].arity);
  }

  std::span<const Operand> operands() const { return {&operands_.array[0], operand_count_}; }

  template <class Visitor>
  void for_each_operand(const Visitor& visitor) const {
    for (const Operand& operand : operands()) visitor(operand);
  }

  /// Runs the steps one after another over pieces of the tile that are small enough for all their
  /// values to stay in L1.
  template <class Target>
  [[gnu::noinline]] void apply(const Tile& tile, const AnyOutput& output) const;

 private:
  template <class Target>
  class Evaluation;

  struct Signature {
    std::string_view name;
    int arity;
  };

  static constexpr auto signatures = std::apply(
      [](const auto&... function) {
        return std::array{Signature{function.name, function.arity}...};
      },
      detail::functions);

  static constexpr std::uint8_t find(std::string_view name) {
    std::uint8_t number = 0;
    while (number < signatures.size() && signatures[number].name != name) ++number;
    return number;
  }

  Value add(Kind kind, std::uint8_t number, Inputs inputs = {}, f32 scalar = 0) {
    if (size_ == max_steps) return fail("the epilogue has more than ", max_steps, " steps");
    steps_[size_] = {kind, number, inputs, scalar};
    return static_cast<Value>(size_++);
  }

  std::uint8_t remember(const Operand& operand) {
    if (operand_count_ == max_operands) {
      fail("the epilogue has more than ", max_operands, " arrays");
      return 0;
    }
    std::construct_at(&operands_.array[operand_count_], operand);
    return static_cast<std::uint8_t>(operand_count_++);
  }

  Value checked(Value value) {
    if (static_cast<std::size_t>(value) < size_) return value;
    return fail("an input is not a Value of this epilogue program");
  }

  template <class... Pieces>
  Value fail(const Pieces&... pieces) {
    if (status_.ok()) status_ = invalid_value(pieces...);
    return {};
  }

  /// Left uninitialised: clearing it would be a good part of a tiny call's time.
  union OperandStorage {
    OperandStorage() {}  // NOLINT(*-use-equals-default)
    Operand array[max_operands];
  };

  std::array<Step, max_steps> steps_;
  OperandStorage operands_;
  std::size_t size_ = 0;
  std::size_t operand_count_ = 0;
  int products_ = 0;
  Status status_;
};

}  // namespace tilewright::epilogue
