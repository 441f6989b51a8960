#pragma once

#include <map>
#include <memory>

#include "tilewright/aicore/tile/instructions.hpp"
#include "tilewright/epilogue/masks.hpp"
#include "tilewright/epilogue/program.hpp"

namespace tilewright::aicore::detail {

template <int Arity, class Compute>
const VectorOperation& operation_of(const epilogue::Function<Arity, Compute>& function) {
  static const VectorOperation operation =
      elementwise<Arity>(function.name.data(), cost_of(function.name), function.compute);
  return operation;
}

/// An epilogue or a tree of tiles, as a list of a vector core's operations. The last step gives the
/// result.
class Formula {
 public:
  enum class Kind : std::uint8_t { sums, number, load, store, call, row_index, column_index, leaf };

  struct Step {
    Kind kind;
    int which = 0;  ///< The number of its product, array or leaf.
    f32 number = 0;
    const VectorOperation* operation = nullptr;
    std::array<int, 3> inputs{-1, -1, -1};
  };

  std::vector<Step> steps{{Kind::sums}};
  std::vector<epilogue::Operand> arrays{};

  /// The operations of the user's own functions. They must outlive the program's run.
  std::vector<std::shared_ptr<const VectorOperation>> own_operations{};

  /// Returns nothing if the epilogue has a node or a type of the user's own, or a reduction.
  /// `leaf(node)` gives the number of a node that stands for a tile, if it can be called with it.
  template <class E, class Leaf = std::nullptr_t>
  static std::optional<Formula> of(const E& epilogue, const Leaf& leaf = {}) {
    Formula formula{{}};
    formula.add(epilogue, leaf);
    return formula.is_known ? std::optional(std::move(formula)) : std::nullopt;
  }

  bool is_identity() const { return steps.size() == 1 && steps[0].kind == Kind::sums; }

  /// Gives each step's result a slot, which is reused after the last step that reads it. Sums come
  /// in slot 0, and numbers have -1.
  std::vector<int> slots() const {
    const auto holder = [&](int step) {
      while (nth(steps, step).kind == Kind::store) step = nth(steps, step).inputs[0];
      return nth(steps, step).kind == Kind::sums ? -1 : step;
    };
    std::map<int, int> last_read{{holder(static_cast<int>(steps.size()) - 1), std::ssize(steps)}};
    for (int step = 0; step < std::ssize(steps); ++step) {
      for (const int input : nth(steps, step).inputs) {
        if (input >= 0) last_read[holder(input)] = std::max(last_read[holder(input)], step);
      }
    }
    std::vector<int> slot_of;
    std::vector<int> busy_until{last_read[-1]};
    for (int step = 0; step < std::ssize(steps); ++step) {
      if (const int own = holder(step); own != step || nth(steps, step).kind == Kind::number) {
        slot_of.push_back(own == step ? -1 : own < 0 ? 0 : nth(slot_of, own));
        continue;
      }
      auto free = std::ranges::find_if(busy_until, [&](int until) { return until <= step; });
      if (free == busy_until.end()) free = busy_until.insert(free, 0);
      *free = last_read[step];
      slot_of.push_back(static_cast<int>(free - busy_until.begin()));
    }
    return slot_of;
  }

  bool is_known = true;

 private:
  int add(const Step& step) {
    steps.push_back(step);
    return static_cast<int>(steps.size()) - 1;
  }

  int add_array(const epilogue::Operand& array, int stored = -1) {
    is_known &= !array.reduction;
    arrays.push_back(array);
    const int which = static_cast<int>(arrays.size()) - 1;
    return add({stored < 0 ? Kind::load : Kind::store, which, 0, nullptr, {stored, -1, -1}});
  }

  template <class E, class Leaf>
  int add(const E& node, const Leaf& leaf) {
    if constexpr (std::invocable<const Leaf&, const E&>) {
      return add({Kind::leaf, leaf(node)});
    } else if constexpr (std::derived_from<E, epilogue::Program>) {
      return add_program(node);
    } else if constexpr (std::same_as<E, epilogue::Scalar>) {
      return add({Kind::number, 0, node.value});
    } else {
      is_known &= std::same_as<E, epilogue::RowIndex> || std::same_as<E, epilogue::ColumnIndex>;
      return add({std::same_as<E, epilogue::RowIndex> ? Kind::row_index : Kind::column_index});
    }
  }

  template <std::size_t Product>
  int add(const epilogue::Accumulator<Product>& /*node*/, const auto& /*leaf*/) {
    return add({Kind::sums, Product});
  }

  template <class T>
  int add(const epilogue::Load<T>& node, const auto& /*leaf*/) {
    return add_array({node.name, node.array});
  }

  template <class Child, class T>
  int add(const epilogue::Store<Child, T>& node, const auto& leaf) {
    return add_array({"the stored matrix", node.array, true}, add(node.child, leaf));
  }

  template <class Compute, class... Children>
  int add(const epilogue::Map<Compute, Children...>& node, const auto& leaf) {
    using Named = epilogue::Function<sizeof...(Children), Compute>;
    Step step{Kind::call};
    std::apply([&, input = step.inputs.begin()](
                   const auto&... child) mutable { ((*input++ = add(child, leaf)), ...); },
               node.children);
    if constexpr (is_among<Named>(epilogue::detail::functions)) {
      step.operation = &operation_of(std::get<Named>(epilogue::detail::functions));
    } else {
      own_operations.push_back(std::make_shared<VectorOperation>(
          elementwise<sizeof...(Children)>("map", unknown_cost, node.function)));
      step.operation = own_operations.back().get();
    }
    return add(step);
  }

  template <class T, class... Members>
  static constexpr bool is_among(const std::tuple<Members...>& /*list*/) {
    return (std::same_as<T, Members> || ...);
  }

  int add_program(const epilogue::Program& program) {
    using Given = epilogue::Program::Kind;
    static const auto operations =
        std::apply([](const auto&... function) { return std::array{&operation_of(function)...}; },
                   epilogue::detail::functions);
    std::vector<int> values;
    for (const auto& [kind, number, inputs, scalar] : program.steps()) {
      const auto input = [&, &inputs = inputs](std::size_t i) {
        return values[static_cast<std::size_t>(inputs[i])];
      };
      if (kind == Given::accumulator) {
        values.push_back(add({Kind::sums, number}));
      } else if (kind == Given::scalar) {
        values.push_back(add({Kind::number, 0, scalar}));
      } else if (kind == Given::copy) {
        values.push_back(input(0));
      } else if (kind == Given::call) {
        Step step{Kind::call, 0, 0, operations[number]};
        for (std::size_t i = 0; i < epilogue::Program::arity_of(number); ++i)
          step.inputs[i] = input(i);
        values.push_back(add(step));
      } else {
        values.push_back(
            add_array(program.operands()[number], kind == Given::store ? input(0) : -1));
      }
    }
    if (values.empty()) return add({Kind::sums});
    if (values.back() + 1 == std::ssize(steps)) return values.back();
    return add({Kind::call, 0, 0, &broadcasting(), {values.back(), -1, -1}});
  }
};

}  // namespace tilewright::aicore::detail
