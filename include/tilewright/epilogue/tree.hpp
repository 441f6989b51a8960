#pragma once

#include <tuple>

#include "tilewright/arch/portable/target.hpp"
#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/tile/lanes.hpp"

// Epilogues as expression trees whose shape is a type. A tree compiles to one loop over a tile.

namespace tilewright {
namespace epilogue {

/// The base of every node. A node has one hook that it must write, and two that it may:
/// - `bind(tile)` returns a function from a vector's Lanes to its value there;
/// - `for_each_operand(visitor)` names the arrays that it and its children touch;
/// - `products()` is how many accumulators it and its children need.
template <class Derived>
struct Node {
  using is_node = void;

  static Status status() { return {}; }
  static constexpr int products() { return 0; }
  static constexpr bool is_identity() { return false; }

  template <class Visitor>
  void for_each_operand(const Visitor& /*visitor*/) const {}

  static constexpr bool writes_integers = true;

  template <class Target, class D>
  void apply(const Tile& finished, const Array<D>& output) const {
    const auto& tree = static_cast<const Derived&>(*this);
    // Reductions come first, because the output may be an array that they read.
    tree.for_each_operand([&]<class Leaf>(const Leaf& operand) {
      if constexpr (requires { Leaf::reduces; }) operand.template reduce<Target>(finished);
    });
    const auto value = tree.bind(finished);
    output.visit_numbers(finished.place,
                         [&](const auto& out) { tile::generate<Target>(out, value); });
  }
};

template <class T>
concept Tree = requires {
  typename T::is_node;
};

template <std::size_t Product>
struct Accumulator : Node<Accumulator<Product>> {
  static constexpr int products() { return Product + 1; }
  static constexpr bool is_identity() { return Product == 0; }

  static auto bind(const Tile& tile) {
    return [sums = tile.sums[Product]](const auto& lanes)
               TILEWRIGHT_INLINE { return lanes.read(sums); };
  }
};

/// A constant. Without the alignment, g++ for AArch64 prints a note on how it is passed, in every
/// file that includes this.
struct alignas(8) Scalar : Node<Scalar> {
  f32 value;

  auto bind(const Tile& /*tile*/) const {
    return [value = value]<class Lanes>(const Lanes&)
               TILEWRIGHT_INLINE { return Lanes::Vector::splat(value); };
  }
};

/// Reads an array that broadcasts to the output's shape.
template <Number T>
struct Load : Node<Load<T>> {
  std::string_view name;
  Array<const T> array;

  template <class Visitor>
  void for_each_operand(const Visitor& visitor) const {
    visitor(Operand{name, array});
  }

  auto bind(const Tile& finished) const { return tile::reader(array.at(finished.place)); }
};

/// Writes its child's value to an array of the output's shape, and passes it on unrounded.
template <Tree Child, Number T>
struct Store : Node<Store<Child, T>> {
  Child child;
  Array<T> array;

  int products() const { return child.products(); }

  template <class Visitor>
  void for_each_operand(const Visitor& visitor) const {
    child.for_each_operand(visitor);
    visitor(Operand{"the stored matrix", array, true});
  }

  auto bind(const Tile& tile) const {
    return [source = child.bind(tile), matrix = array.at(tile.place)](const auto& lanes)
               TILEWRIGHT_INLINE {
                 auto value = source(lanes);
                 lanes.write(value, matrix);
                 return value;
               };
  }
};

/// Applies a function of vectors to its children's values.
template <class Function, Tree... Children>
struct Map : Node<Map<Function, Children...>> {
  Function function;
  std::tuple<Children...> children;

  int products() const {
    return std::apply([](const auto&... child) { return std::max({child.products()...}); },
                      children);
  }

  template <class Visitor>
  void for_each_operand(const Visitor& visitor) const {
    std::apply([&](const auto&... child) { (child.for_each_operand(visitor), ...); }, children);
  }

  auto bind(const Tile& tile) const {
    return std::apply([&](const auto&... child) { return compose(child.bind(tile)...); }, children);
  }

 private:
  template <class... Inputs>
  auto compose(const Inputs&... inputs) const {
    return [&function = function, inputs...](const auto& lanes)
               TILEWRIGHT_INLINE { return function(inputs(lanes)...); };
  }
};

/// A tree, or a number that stands for a scalar.
template <class T>
concept Term = Tree<T> || std::is_arithmetic_v<T>;

template <Term T>
auto as_tree(const T& term) {
  if constexpr (Tree<T>) {
    return term;
  } else {
    return Scalar{{}, static_cast<f32>(term)};
  }
}

}  // namespace epilogue

namespace detail {

/// A Tensor, an Array or a contiguous container, as an Array.
template <class Source>
auto as_array(Source&& source) {
  using T = std::remove_pointer_t<decltype(source.data())>;
  if constexpr (std::convertible_to<Source, Array<T>>) {
    return Array<T>(source);
  } else {
    return array(source.data(), {static_cast<Index>(source.size())});
  }
}

template <class T>
auto load_node(std::string_view name, const Array<T>& array) {
  static_assert(Number<std::remove_const_t<T>>,
                "A tree loads arrays of f32, f16, bf16, i8, u8 or i32.");
  return epilogue::Load<std::remove_const_t<T>>{{}, name, array};
}

}  // namespace detail

/// The product a × b.
inline constexpr epilogue::Accumulator<0> acc;

/// The second product, when B is `both(b1, b2)`.
inline constexpr epilogue::Accumulator<1> acc2;

inline epilogue::Scalar scalar(f32 value) { return {{}, value}; }

// These three take a Tensor, an Array or a contiguous container, which must outlive the tree.

/// Any array that broadcasts to the output's shape. It may be the output itself.
auto load(const auto& matrix) {
  return detail::load_node("the loaded matrix", detail::as_array(matrix));
}

/// One value for each column of the output.
auto per_column(const auto& vector) {
  const auto values = detail::as_array(vector);
  return detail::load_node("per_column's vector", values.with_layout(values.layout().with_axis(1)));
}

/// One value for each row of the output.
auto per_row(const auto& vector) {
  const auto values = detail::as_array(vector);
  return detail::load_node("per_row's vector", values.with_layout(values.layout().with_axis(0)));
}

/// An extra output: `value` is written to `matrix`, and the tree goes on with it.
template <epilogue::Tree Child, class Destination>
[[nodiscard]] auto store(const Child& value, const Destination& matrix) {
  using T = typename Destination::Value;
  static_assert(Number<T>, "tw::store needs a writable matrix of f32, f16, bf16, i8, u8 or i32.");
  return epilogue::Store<Child, T>{{}, value, matrix};
}

namespace detail {

template <class Function, epilogue::Tree... Children>
auto map_node(const Function& function, const Children&... children) {
  using V = arch::Portable::Vector;
  constexpr bool generic =
      std::is_invocable_r_v<V, const Function&, std::conditional_t<true, V, Children>...>;
  static_assert(generic,
                "tw::map needs a generic function from vectors to a vector, such as "
                "[](const auto& x) { return x * x; }.");
  if constexpr (generic) {
    return epilogue::Map<Function, Children...>{{}, function, {children...}};
  } else {
    return acc;  // This avoids further errors after the static_assert.
  }
}

}  // namespace detail

/// Applies a generic function, such as a lambda with `const auto&` parameters, to each vector.
template <epilogue::Term X, class Function>
auto map(const X& x, const Function& function) {
  return detail::map_node(function, epilogue::as_tree(x));
}

template <epilogue::Term X, epilogue::Term Y, class Function>
auto map(const X& x, const Y& y, const Function& function) {
  return detail::map_node(function, epilogue::as_tree(x), epilogue::as_tree(y));
}

}  // namespace tilewright
