#pragma once

#include <algorithm>
#include <functional>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/device/prologue.hpp"
#include "tilewright/epilogue/checks.hpp"
#include "tilewright/epilogue/writer.hpp"
#include "tilewright/kernel/quantized_operands.hpp"
#include "tilewright/weights/packed.hpp"
#include "tilewright/weights/quantized.hpp"
#include "tilewright/weights/quantized_activations.hpp"

namespace tilewright {
namespace detail {

template <class T>
block::detail::PackedSource<T> source_of(std::reference_wrapper<const PackedWeights<T>> weights) {
  return source_of(weights.get());
}

inline block::detail::QuantizedSource source_of(const QuantizedWeights& weights) {
  return quantized_source(weights);
}

template <class Strided>
auto source_of(const Strided& matrix) -> Array<const typename Strided::Value> {
  return matrix;
}

template <class Source>
const block::detail::Products<Source>& products_of(
    const block::detail::Products<Source>& products) {
  return products;
}

template <class B>
auto products_of(const B& b) -> block::detail::Products<decltype(source_of(b))> {
  return {{source_of(b)}, 1};
}

template <class Right, class B>
concept RightOperand = requires(const Right& b) {
  requires std::same_as < typename std::remove_cvref_t<decltype(products_of(b))>::Value,
  const B > ;
};

template <class T>
ArrayLayout shape_of(const block::detail::PackedSource<T>& source) {
  return ArrayLayout(std::array{source.panels.rows(), source.panels.columns()});
}

template <class T>
const ArrayLayout& shape_of(const Array<T>& source) {
  return source.layout();
}

inline ArrayLayout shape_of(const block::detail::QuantizedSource& source) {
  return ArrayLayout(std::array{source.k, source.weights.columns()});
}

/// Whether one prepared copy of A can serve both weights.
inline bool share_activations(const block::detail::QuantizedSource& first,
                              const block::detail::QuantizedSource& second) {
  return first.decoder == second.decoder && first.activations == second.activations &&
         first.weights.rows() == second.weights.rows() &&
         std::ranges::equal(first.order, second.order);
}

/// Checks that the weights of two products can share one copy of A.
inline Status check_alike(const block::detail::QuantizedSource& first,
                          const block::detail::QuantizedSource& second) {
  if (share_activations(first, second)) return {};
  if (first.decoder != second.decoder || first.activations != second.activations) {
    return invalid_type(
        "the second weights are ", second.decoder->name, "; they must be ", first.decoder->name,
        " as the first are, and like them in their zero points and their activations");
  }

  return invalid_value(
      "the second weights have their columns in other groups; they must have the first's g_idx");
}

template <class E>
concept WritesIntegers = E::writes_integers;

/// One call's arguments, in the form that the layers below take. Operands is one of the kinds in
/// kernel/operands.hpp.
template <class Operands, class D, Epilogue E>
struct GemmArguments : Operands {
  using Operands::a;
  using Operands::b;
  using Operands::packed;
  static constexpr bool quantized = std::same_as<Operands, kernel::detail::QuantizedOperands>;

  Array<D> out;
  const E& epilogue;

  /// Set for one group of several. `a` and `b` are then its own, but `out` is the whole output.
  std::optional<epilogue::detail::Origin> origin{};

  std::optional<AnyPrologue> prologue{};

  /// Checks the arguments. With `row_groups`, b and the epilogue have a batch of that size, which
  /// `out` lacks.
  Status check(Reductions reductions, std::optional<Index> row_groups = std::nullopt) const {
    ArrayLayout whole = out.layout();
    if (row_groups) whole.set(2, *row_groups, 0);
    if constexpr (quantized) {
      if (this->a_scales) TILEWRIGHT_TRY(check_row_scales(a, *this->a_scales));
    }
    std::array<epilogue::Operand, 1 + max_products> inputs;
    std::size_t count = 0;
    for_each_input([&](const epilogue::Operand& input) { inputs[count++] = input; });
    const auto strided = std::span(inputs).first(count);

    for (const auto& input : strided)
      TILEWRIGHT_TRY(check_array(input.name, input.array, Kinds::any));
    constexpr bool any_number = !std::same_as<D, void> || WritesIntegers<E>;
    TILEWRIGHT_TRY(check_array("out", out, any_number ? Kinds::numbers : Kinds::floats));
    TILEWRIGHT_TRY(check_shapes(whole));
    if constexpr (quantized) {
      if (b.count > 1) TILEWRIGHT_TRY(check_alike(b[0], b[1]));
    }
    TILEWRIGHT_TRY(check_writable("out", out));
    for (const auto& input : strided)
      TILEWRIGHT_TRY(check_disjoint("out", out, input.name, input.array));
    TILEWRIGHT_TRY(check_epilogue(epilogue, out, whole, strided, reductions));
    if (prologue) TILEWRIGHT_TRY(prologue->check(a, out, epilogue));
    if (std::max(epilogue.products(), 1) != b.count) {
      return invalid_value("the epilogue reads ", epilogue.products(), " product(s), but b holds ",
                           b.count, "; they must agree");
    }
    return {};
  }

  /// Describes the product for the planner. `check()` must have passed.
  block::Workload workload() const {
    block::Workload work{{a.rows(), out.columns(), a.columns()},
                         origin ? 1 : out.layout().batch_count(),
                         b.count,
                         kernel::detail::form_of(a),
                         {},
                         writer(false).holds_sums()};
    this->describe(work);
    if (prologue) {
      work.a = {a.dtype(), block::Storage::rows, false, work.a.matrices};
      work.prologue = a.dtype();
    }
    if (work.multiplies_bytes()) work.a = {DType::i8, block::Storage::rows, false, work.a.matrices};
    return work;
  }

  /// Applies any prologue to this worker's share of A's rows, and then prepares the operands.
  template <class Parts>
  void prepare(const kernel::detail::GemmRecipe& recipe, std::byte* shared, Index worker,
               Index workers) const {
    if (!prologue) return Operands::template prepare<Parts>(recipe, shared, worker, workers);
    const Operands staged = after_prologue(shared);
    const AnyOutput copy(const_cast<void*>(AnyArray(staged.a).data()), a.dtype(),
                         staged.a.layout());
    const Range rows = even_part(a.layout().batch_count() * a.rows(), workers, worker);
    for (Index row = rows.begin; row < rows.end(); ++row)
      prologue->apply(recipe.isa, {a, row}, {copy, row});
    if (recipe.prepares()) staged.template prepare<Parts>(recipe, shared, worker, workers);
  }

  template <class Parts>
  void with_multiplier(const kernel::detail::GemmRecipe& recipe, std::byte* shared,
                       const block::detail::WorkerContext& worker_context,
                       kernel::detail::UseMultiplier use) const {
    if (!prologue)
      return Operands::template with_multiplier<Parts>(recipe, shared, worker_context, use);
    after_prologue(shared).template with_multiplier<Parts>(recipe, shared, worker_context, use);
  }

  epilogue::detail::Writer<E, D> writer(bool transposed) const {
    return {epilogue, out, transposed, origin.value_or(epilogue::detail::Origin{}),
            std::same_as<Operands, kernel::detail::IntegerOperands>};
  }

  void for_each_array(FunctionRef<void(const epilogue::Operand&)> visit) const {
    for_each_input(visit);
    visit({"out", out, true});
    epilogue.for_each_operand(visit);
  }

 private:
  Operands after_prologue(std::byte* shared) const {
    Operands staged = *this;
    const AnyArray copy = block::detail::Repacked(a, block::Storage::rows, shared).array();
    using T = typename decltype(Operands::a)::Value;
    if constexpr (std::is_void_v<T>) {
      staged.a = copy;
    } else {
      staged.a = copy.as<std::remove_const_t<T>>();
    }
    return staged;
  }

  template <class Visit>
  void for_each_input(const Visit& visit) const {
    visit({"a", a});
    if constexpr (quantized) {
      if (this->a_scales) visit({"x's scales", this->a_scales->scales});
      if (this->a_scales && this->a_scales->zero_points)
        visit({"x's zero points", *this->a_scales->zero_points});
    } else if constexpr (!packed) {
      for (int i = 0; i < b.count; ++i) visit({i == 0 ? "b" : "the second b", b[i]});
    }
  }

  Status check_shapes(const ArrayLayout& whole) const {
    const ArrayLayout& left = a.layout();
    const ArrayLayout& right = shape_of(b[0]);
    if (b.count > 1 && !same_shape(right, shape_of(b[1]))) {
      return invalid_value("the second b has shape ", shape_of(b[1]).shape_text(),
                           "; it must have the first's, ", right.shape_text());
    }
    if (left.extent(0) != right.extent(1)) {
      return invalid_value("b has shape ", right.shape_text(), "; it must have ", left.extent(0),
                           " rows, as a has shape ", left.shape_text());
    }
    if (out.rows() != left.extent(1) || out.columns() != right.extent(0) ||
        !broadcasts(left, out.layout(), 2) || !broadcasts(right, whole, 2)) {
      return invalid_value("out has shape ", out.layout().shape_text(),
                           "; it must have that of the product of a, ", left.shape_text(),
                           ", and b, ", right.shape_text());
    }
    return {};
  }
};

template <class A, class B, class D>
concept GemmTypes = ((Element<A> && Element<B>) || (Byte<A> && Byte<B>) ||
                     ((Element<A> || std::same_as<A, Quantized>)&&std::same_as<B, Quantized>)) &&
                    (Number<D> || std::same_as<D, void>);

template <class A, class Left, class Source>
auto operands_of(const Left& a, const block::detail::Products<Source>& b) {
  if constexpr (std::same_as<A, Quantized>) {
    return kernel::detail::QuantizedOperands{a.values, b, scales_of(a)};
  } else if constexpr (std::same_as<Source, block::detail::QuantizedSource>) {
    return kernel::detail::QuantizedOperands{Array<const A>(a), b};
  } else if constexpr (Byte<A>) {
    return kernel::detail::IntegerOperands{Array<const A>(a), {{b[0], b[1]}, b.count}};
  } else {
    return kernel::detail::FloatOperands<A, Source>{a, b};
  }
}

/// Calls `function` with the GemmArguments. A wrong type fails to compile, with a short message.
template <class A, class B, class D, class Outcome, class Left, class Right, class Out, class E,
          class Function>
Outcome with_arguments(const Left& a, const Right& b, const Out& out, const E& epilogue,
                       const Function& function) {
  constexpr bool a_fits = std::convertible_to<
      decltype(without_prologue(a)),
      std::conditional_t<std::same_as<A, Quantized>, QuantizedActivations, Array<const A>>>;
  constexpr bool b_fits = RightOperand<Right, B>;
  constexpr bool out_fits = std::convertible_to<Out, Array<D>>;
  static_assert(a_fits,
                "a must be a Tensor or an Array of the A in Gemm<A, B, D>, or QuantizedActivations "
                "for Quantized.");
  static_assert(b_fits,
                "b must be a Tensor, an Array or PackedWeights of the B in Gemm<A, B, D>, or "
                "QuantizedWeights for Quantized.");
  static_assert(out_fits, "out must be a writable Tensor or Array of the D in Gemm<A, B, D>.");
  static_assert(
      Epilogue<E>,
      "The epilogue must be a tree or a Program; wrap a lambda as tw::map(tw::acc, lambda).");
  if constexpr (a_fits && b_fits && out_fits && Epilogue<E>) {
    using Operands = decltype(operands_of<A>(without_prologue(a), products_of(b)));
    return function(GemmArguments<Operands, D, E>{
        operands_of<A>(without_prologue(a), products_of(b)), out, epilogue, {}, prologue_of(a)});
  } else {
    return Status();
  }
}

}  // namespace detail

/// Two B operands of one shape and kind, multiplied by the same A in one pass. The epilogue reads
/// the products as `acc` and `acc2`.
template <class B>
auto both(const B& first, const B& second)
    -> block::detail::Products<decltype(detail::source_of(first))> {
  return {{detail::source_of(first), detail::source_of(second)}, 2};
}

}  // namespace tilewright
