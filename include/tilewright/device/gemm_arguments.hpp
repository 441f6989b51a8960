#pragma once

#include "tilewright/block/blocking.hpp"
#include "tilewright/device/checks.hpp"
#include "tilewright/device/packed_weights.hpp"
#include "tilewright/epilogue/writer.hpp"

namespace tilewright {
namespace detail {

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

/// Where both axes would do, the order is that of MainLoop::run_step.
inline block::Storage storage_of(const ArrayLayout& layout) {
  if (layout.stride(0) == 1) return block::Storage::rows;
  if (layout.stride(1) == 1 || layout.extent(1) <= 1) return block::Storage::columns;
  return layout.extent(0) <= 1 ? block::Storage::rows : block::Storage::scattered;
}

/// One call's operands, in the form that the layers below take.
template <Element A, class Source, class D, Epilogue E>
struct GemmArguments {
  using B = std::remove_const_t<typename Source::Value>;
  static constexpr bool packed = std::same_as<Source, block::detail::PackedSource<B>>;

  Array<const A> a;
  block::detail::Products<Source> b;
  Array<D> out;
  const E& epilogue;

  Status check() const {
    const std::array<std::string_view, max_products> b_names{"b", "the second b"};
    std::array<epilogue::Operand, 1 + max_products> inputs{{{"a", a}}};
    std::size_t count = 1;
    if constexpr (!packed) {
      for (int i = 0; i < b.count; ++i, ++count) inputs[count] = {b_names[count - 1], b[i]};
    }
    const auto strided = std::span(inputs).first(count);

    for (const auto& input : strided) TILEWRIGHT_TRY(check_array(input.name, input.array));
    TILEWRIGHT_TRY(check_array("out", out));
    TILEWRIGHT_TRY(check_shapes());
    TILEWRIGHT_TRY(check_writable("out", out));
    for (const auto& input : strided)
      TILEWRIGHT_TRY(check_apart("out", out, input.name, input.array));
    TILEWRIGHT_TRY(check_epilogue(epilogue, out, strided));
    if (std::max(epilogue.products(), 1) != b.count) {
      return invalid_value("the epilogue reads ", epilogue.products(), " product(s), but b holds ",
                           b.count, "; they must agree");
    }
    return {};
  }

  /// Requires that `check()` passed.
  block::Workload workload() const {
    block::Storage b_storage = block::Storage::panels;
    if constexpr (!packed) {
      b_storage = storage_of(b[0].layout());
      if (storage_of(b[b.count - 1].layout()) != b_storage) b_storage = block::Storage::scattered;
    }
    return {{a.rows(), out.columns(), a.columns()},
            out.layout().batch_count(),
            b.count,
            {dtype_of<A>, storage_of(a.layout())},
            {dtype_of<B>, b_storage},
            epilogue::detail::Writer(epilogue, out).holds_sums()};
  }

 private:
  Status check_shapes() const {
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
        !broadcasts(left, out.layout(), 2) || !broadcasts(right, out.layout(), 2)) {
      return invalid_value("out has shape ", out.layout().shape_text(),
                           "; it must have that of the product of a, ", left.shape_text(),
                           ", and b, ", right.shape_text());
    }
    return {};
  }
};

}  // namespace detail

/// Two B operands of one shape and kind, multiplied by the same A in one pass. The epilogue reads
/// the products as `acc` and `acc2`.
template <class B>
auto both(const B& first, const B& second)
    -> block::detail::Products<decltype(detail::source_of(first))> {
  return {{detail::source_of(first), detail::source_of(second)}, 2};
}

}  // namespace tilewright
