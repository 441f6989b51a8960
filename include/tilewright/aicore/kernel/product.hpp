#pragma once

#include <memory>

#include "tilewright/aicore/arch/program.hpp"
#include "tilewright/aicore/block/formula.hpp"
#include "tilewright/block/workload.hpp"
#include "tilewright/epilogue/writer.hpp"

// These types describe a product with its types erased, so that a chip's kernel is compiled only
// once.

namespace tilewright::aicore::detail {

/// An epilogue that a cube core can apply alone: relu((acc + bias) × scales), or a part of that.
struct CubeEpilogue {
  std::optional<AnyArray> bias{};
  std::optional<AnyArray> scales{};
  f32 scale = 1;
  bool relu = false;

  bool only_adds() const { return !scales && scale == 1 && !relu; }
};

/// Matches an epilogue tree against CubeEpilogue's form, and returns nothing if it does not fit.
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
  } else if constexpr (sizeof...(Terms) == 1 && requires { term.name; }) {  // The term is a Load.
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

// `functions_in` counts the functions in an epilogue tree, to time one that has no Formula.

template <class E>
inline constexpr Index functions_in = 0;

template <class Function, class... Children>
inline constexpr Index functions_in<epilogue::Map<Function, Children...>> =
    (1 + ... + functions_in<Children>);

template <class Child, class T>
inline constexpr Index functions_in<epilogue::Store<Child, T>> = functions_in<Child>;

struct FusedProduct;

/// The arguments of one matrix product.
struct Product {
  block::Workload work;
  AnyArray a;
  AnyArray b;
  AnyOutput out;
  epilogue::detail::Origin origin{};

  /// If the weights were packed, this owns the plain copy that `b` views. A chip holds them as zN.
  std::shared_ptr<const void> unpacked_b{};

  /// This is empty if the epilogue needs the vector cores.
  std::optional<CubeEpilogue> on_cube = CubeEpilogue{};
  std::vector<epilogue::Operand> operands{};

  /// This is empty if the epilogue has a node or a type of the user's own, which is CPU code.
  std::optional<Formula> formula = Formula{};
  Index passes = 0;  ///< Such an epilogue is timed as this many passes of the vector pipe.

  /// Applies such an epilogue to the sums for a place of `out`, and writes the result to the same
  /// place of the given array.
  std::function<void(const RowMajor<f32>&, const Place&, const AnyOutput&)> apply{};

  std::function<void(const Place&)> on_finished{};  ///< This may be empty.

  /// This is set if the product has a prologue, quantised weights or a second product. It then runs
  /// as a tile program, and `b` is not used.
  std::shared_ptr<const FusedProduct> fused{};

  /// Fills in every field that describes the epilogue, except `apply`.
  template <class E>
  void describe(const E& epilogue) {
    on_cube = cube_epilogue(epilogue);
    passes = functions_in<E>;
    formula = Formula::of(epilogue);
    epilogue.for_each_operand(
        [&](const epilogue::Operand& operand) { operands.push_back(operand); });
    if (formula) operands = formula->arrays;
  }
};

/// A Product's arrays in a program's GM.
struct PlacedProduct {
  const Product* product;
  GlobalArray a;
  GlobalArray b;
  GlobalArray out;
  std::vector<GlobalArray> operands{};

  /// If this is true, whole blocks need no vector core, and `bias` and `scales` may be set.
  bool finishes_on_cube = false;
  std::optional<GlobalArray> bias{};
  std::optional<GlobalArray> scales{};

  std::vector<int> slots{};  ///< Those of its formula.

  /// How many strips of UB its epilogue needs, with one for broadcasts.
  Index strips() const { return slots.size() > 1 ? std::ranges::max(slots) + 2 : 1; }
};

}  // namespace tilewright::aicore::detail
