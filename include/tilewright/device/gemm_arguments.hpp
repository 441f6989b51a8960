#pragma once

#include <functional>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/device/checks.hpp"
#include "tilewright/device/packed_weights.hpp"
#include "tilewright/epilogue/writer.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"

namespace tilewright {
namespace detail {

template <class T>
block::detail::PackedSource<T> source_of(std::reference_wrapper<const PackedWeights<T>> weights) {
  return source_of(weights.get());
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

inline block::Storage storage_of(const ArrayLayout& layout) {
  if (layout.stride(0) == 1) return block::Storage::rows;
  if (layout.stride(1) == 1 || layout.extent(1) <= 1) return block::Storage::columns;
  return layout.extent(0) <= 1 ? block::Storage::rows : block::Storage::scattered;
}

inline block::OperandForm form_of(const AnyArray& array) {
  const ArrayLayout& layout = array.layout();
  const block::Storage storage = storage_of(layout);
  const Index stride = layout.stride(storage == block::Storage::columns ? 0 : 1);
  return {array.dtype(), storage, block::aliases_in_cache(stride * element_bytes(array.dtype())),
          layout.batch_count()};
}

/// One call's operands, in the form that the layers below take.
template <Element Left, class Source, class D, Epilogue E>
struct GemmArguments {
  using A = Left;
  using B = std::remove_const_t<typename Source::Value>;
  static constexpr bool packed = std::same_as<Source, block::detail::PackedSource<B>>;

  Array<const A> a;
  block::detail::Products<Source> b;
  Array<D> out;
  const E& epilogue;

  /// For one group of several. Then `a` and `b` are its own matrices, and `out` is everyone's.
  std::optional<epilogue::detail::Origin> origin{};

  /// With `row_groups`, b and the epilogue have a batch of that size, which `out` lacks.
  Status check(std::optional<Index> row_groups = std::nullopt) const {
    ArrayLayout whole = out.layout();
    if (row_groups) whole.set(2, *row_groups, 0);
    const std::array<std::string_view, max_products> b_names{"b", "the second b"};
    std::array<epilogue::Operand, 1 + max_products> inputs{{{"a", a}}};
    std::size_t count = 1;
    if constexpr (!packed) {
      for (int i = 0; i < b.count; ++i, ++count) inputs[count] = {b_names[count - 1], b[i]};
    }
    const auto strided = std::span(inputs).first(count);

    for (const auto& input : strided) TILEWRIGHT_TRY(check_array(input.name, input.array));
    TILEWRIGHT_TRY(check_array("out", out));
    TILEWRIGHT_TRY(check_shapes(whole));
    TILEWRIGHT_TRY(check_writable("out", out));
    for (const auto& input : strided)
      TILEWRIGHT_TRY(check_apart("out", out, input.name, input.array));
    TILEWRIGHT_TRY(check_epilogue(epilogue, out, whole, strided));
    if (std::max(epilogue.products(), 1) != b.count) {
      return invalid_value("the epilogue reads ", epilogue.products(), " product(s), but b holds ",
                           b.count, "; they must agree");
    }
    return {};
  }

  /// Requires that `check()` passed.
  block::Workload workload() const {
    block::OperandForm b_form{dtype_of<B>, block::Storage::panels};
    if constexpr (!packed) {
      b_form = form_of(b[0]);
      if (b.count > 1 && storage_of(b[1].layout()) != b_form.storage) {
        b_form.storage = block::Storage::scattered;
      }
    }
    return {{a.rows(), out.columns(), a.columns()},
            origin ? 1 : out.layout().batch_count(),
            b.count,
            form_of(a),
            b_form,
            writer(false).holds_sums()};
  }

  epilogue::detail::Writer<E, D> writer(bool transposed) const {
    return {epilogue, out, transposed, origin.value_or(epilogue::detail::Origin{})};
  }

  void for_each_array(FunctionRef<void(const epilogue::Operand&)> visit) const {
    visit({"a", a});
    if constexpr (!packed) {
      for (int i = 0; i < b.count; ++i) visit({"b", b[i]});
    }
    visit({"out", out, true});
    epilogue.for_each_operand(visit);
  }

  /// With the copies that `recipe` has in `shared`, each of which is shown to `visit`.
  GemmArguments repacked(const kernel::detail::GemmRecipe& recipe, std::byte* shared,
                         FunctionRef<void(const block::detail::Repacked&)> visit) const {
    GemmArguments result = *this;
    const auto replace = [&]<class T>(Array<const T>& array, block::Storage storage, Index offset) {
      const block::detail::Repacked copy(array, storage, shared + offset);
      visit(copy);
      array = copy.array().as<T>();
    };
    if (recipe.blocking.repack_a)
      replace(result.a, recipe.work.a.storage, recipe.repacked_a_offset());
    if constexpr (!packed) {
      for (int i = 0; recipe.blocking.repack_b && i < b.count; ++i) {
        replace(result.b.sources.data()[i], recipe.work.b.storage, recipe.repacked_b_offset(i));
      }
    }
    return result;
  }

 private:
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

/// Gives `function` the arguments in their inner form, or fails to compile with one sentence.
template <class A, class B, class D, class Outcome, class Left, class Right, class Out, class E,
          class Function>
Outcome with_arguments(const Left& a, const Right& b, const Out& out, const E& epilogue,
                       const Function& function) {
  constexpr bool a_fits = std::convertible_to<Left, Array<const A>>;
  constexpr bool b_fits = RightOperand<Right, B>;
  constexpr bool out_fits = std::convertible_to<Out, Array<D>>;
  static_assert(a_fits, "a must be a Tensor or an Array of the A in Gemm<A, B, D>.");
  static_assert(b_fits, "b must be a Tensor, an Array or PackedWeights of the B in Gemm<A, B, D>.");
  static_assert(out_fits, "out must be a writable Tensor or Array of the D in Gemm<A, B, D>.");
  static_assert(
      Epilogue<E>,
      "The epilogue must be a tree or a Program; wrap a lambda as tw::map(tw::acc, lambda).");
  if constexpr (a_fits && b_fits && out_fits && Epilogue<E>) {
    using Source = std::remove_cvref_t<decltype(products_of(b)[0])>;
    return function(GemmArguments<A, Source, D, E>{a, products_of(b), out, epilogue});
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
