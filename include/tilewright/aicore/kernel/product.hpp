#pragma once

#include <memory>

#include "tilewright/aicore/arch/program.hpp"
#include "tilewright/block/workload.hpp"
#include "tilewright/epilogue/program.hpp"
#include "tilewright/epilogue/writer.hpp"

// One product with its types erased, so that a chip's kernel is compiled once for them all.

namespace tilewright::aicore::detail {

/// An epilogue that a cube core applies by itself: relu((acc + bias) × scales), or a part of that.
struct CubeEpilogue {
  std::optional<AnyArray> bias{};
  std::optional<AnyArray> scales{};
  f32 scale = 1;
  bool relu = false;

  bool only_adds() const { return !scales && scale == 1 && !relu; }
};

template <class E>
std::optional<CubeEpilogue> cube_epilogue(const E& epilogue) {
  return epilogue.is_identity() ? std::optional(CubeEpilogue{}) : std::nullopt;
}

template <class Function, class X, class... Terms>
std::optional<CubeEpilogue> cube_epilogue(const epilogue::Map<Function, X, Terms...>& node) {
  namespace functions = tilewright::detail;
  std::optional<CubeEpilogue> form = cube_epilogue(std::get<0>(node.children));
  if (!form) return std::nullopt;
  const auto& term = std::get<sizeof...(Terms)>(node.children);
  if constexpr (std::same_as<Function, functions::compute_relu>) {
    form->relu = true;
    return form;
  } else if constexpr (std::same_as<Function, functions::compute_multiply> &&
                       requires { term.value; }) {
    if (!form->only_adds()) return std::nullopt;
    form->scale = term.value;
    return form;
  } else if constexpr (sizeof...(Terms) == 1 && requires { term.name; }) {  // A Load.
    if (!form->only_adds() || term.array.rows() != 1 || term.array.columns() == 1)
      return std::nullopt;
    if (std::same_as<Function, functions::compute_multiply>) {
      form->scales = term.array;
      return form;
    }
    if (std::same_as<Function, functions::compute_add> && !form->bias)
      return CubeEpilogue{term.array};
  }
  return std::nullopt;
}

// How often the vector unit passes over a tile for an epilogue: once for each function.

template <class E>
inline constexpr Index functions_in = 0;

template <class Function, class... Children>
inline constexpr Index functions_in<epilogue::Map<Function, Children...>> =
    (1 + ... + functions_in<Children>);

template <class Child, class T>
inline constexpr Index functions_in<epilogue::Store<Child, T>> = functions_in<Child>;

struct Product {
  block::Workload work;
  AnyArray a;
  AnyArray b;
  AnyOutput out;
  epilogue::detail::Origin origin{};

  /// For packed weights, which a chip holds as zN: the memory of `b`.
  std::shared_ptr<const void> unpacked_b{};

  std::optional<CubeEpilogue> on_cube = CubeEpilogue{};
  std::vector<epilogue::Operand> operands{};
  Index passes = 0;

  /// Applies the epilogue to the sums for a place of `out`, and writes to that place of another
  /// array.
  std::function<void(const RowMajor<f32>&, const Place&, const AnyOutput&)> apply{};

  std::function<void(const Place&)> on_finished{};  ///< It may be null.

  /// Fills in all of the epilogue but `apply`.
  template <class E>
  void describe(const E& epilogue) {
    on_cube = cube_epilogue(epilogue);
    passes = functions_in<E>;
    if constexpr (std::derived_from<E, tilewright::epilogue::Program>) passes = epilogue.calls();
    epilogue.for_each_operand(
        [&](const epilogue::Operand& operand) { operands.push_back(operand); });
  }
};

/// A Product's arrays in a program's GM.
struct PlacedProduct {
  const Product* product;
  GlobalArray a;
  GlobalArray b;
  GlobalArray out;
  std::vector<GlobalArray> operands{};

  /// Whether whole blocks need no vector core. Then they may have these two.
  bool finishes_on_cube = false;
  std::optional<GlobalArray> bias{};
  std::optional<GlobalArray> scales{};
};

}  // namespace tilewright::aicore::detail
