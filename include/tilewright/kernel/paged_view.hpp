#pragma once

#include "tilewright/block/pages.hpp"
#include "tilewright/core/checks.hpp"
#include "tilewright/kernel/tile.hpp"

namespace tilewright {

/// Rows of one of the caller's arrays that may lie in pages, as those of a KV cache do. It borrows
/// the array and the list of pages. A worker reads it through a PageBuffer.
///
/// T is the stored type: a float, i8 or an 8-bit float; or void, if it is known only at run time.
template <class T>
class PagedView {
  static_assert(std::is_void_v<T> || detail::Cached<T>,
                "PagedView<T> takes f32, f16, bf16, i8, f8_e4m3, f8_e5m2 or void.");

 public:
  /// Views the rows of the array's matrix at the coordinates `matrix`, innermost first.
  explicit PagedView(const ScaledArray& array, const BatchIndex& matrix = {})
      : PagedView(array, matrix, {&first_page, 1}, 1) {}

  /// Views the rows of `pages`, end to end. The pool's outermost axis counts pages, and `matrix`
  /// must have 0 for that axis.
  PagedView(const ScaledArray& pool, const BatchIndex& matrix, IndexList pages)
      : PagedView(pool, matrix, pages, pool.values.layout().rank() - 1) {}

  /// The list of pages is borrowed, so it must not be a temporary container.
  template <std::ranges::range Pages>
  requires(!std::ranges::borrowed_range<Pages>)
      PagedView(const ScaledArray& pool, const BatchIndex& matrix, Pages&& pages)
  = delete;

  Index height() const { return own_.rows.size; }
  Index width() const { return own_.values.columns(); }
  DType dtype() const { return own_.values.dtype; }

  friend const block::detail::PagedSource& source_of(const PagedView& view) { return view.own_; }

  PagedView rows(Range part) const {
    PagedView slice = *this;
    slice.own_.rows = {own_.rows.begin + detail::within(part, height(), "rows").begin, part.size};
    return slice;
  }

 private:
  static constexpr Index first_page = 0;

  PagedView(const ScaledArray& pool, const BatchIndex& matrix, IndexList pages, int page_axis) {
    const ArrayLayout& shape = pool.values.layout();
    if (page_axis < 1 || page_axis >= max_rank || shape.rank() < 2)
      throw detail::Refusal(invalid_value("a paged view's array has shape ", shape.shape_text(),
                                          "; it must be [..., rows, columns]"));
    own_.pool_pages = page_axis > 1 ? shape.extent(page_axis) : 1;
    for (int axis = 2; axis < shape.rank(); ++axis) {
      if (shape.extent(axis) != 1 && (axis != page_axis || detail::nth(matrix, axis - 2) != 0))
        detail::within({detail::nth(matrix, axis - 2), 1},
                       axis == page_axis ? 1 : shape.extent(axis), "matrices");
    }
    if (pool.scales && !scales_fit(pool))
      throw detail::Refusal(detail::check_scaled("a paged view", pool));

    const Index page_rows = pool.values.rows();
    const auto paged = [&](const AnyArray& array) -> block::detail::PagedMatrix {
      const ArrayLayout& layout = array.layout();
      const Indexed table{pages.data, pages.stride, pages.size, layout.stride(page_axis)};
      return {static_cast<const std::byte*>(array.data()) +
                  layout.batch_offset(matrix) * element_bytes(array.dtype()),
              array.dtype(),
              Layout(nest(mode(page_rows, layout.stride(1)), table), layout.matrix().mode<1>())};
    };
    own_.values = paged(pool.values);
    if (pool.scales) own_.scales = paged(*pool.scales);
    if (page_axis != 2) {
      const auto bytes = [](const AnyArray& array) {
        return array.layout().stride(2) * element_bytes(array.dtype());
      };
      own_.matrices = shape.extent(2) > 1 ? shape.extent(2) - matrix[0] : 1;
      own_.value_stride = bytes(pool.values);
      own_.scale_stride = pool.scales ? bytes(*pool.scales) : 0;
    }
    own_.rows = {0, pages.size * page_rows};
  }

  static bool scales_fit(const ScaledArray& pool) {
    const AnyArray& scales = *pool.scales;
    return is_element(scales.dtype()) && scales.columns() == 1 &&
           detail::broadcasts(scales.layout(), pool.values.layout(), 1);
  }

  block::detail::PagedSource own_;
};

template <class T>
Transposed<PagedView<T>> transposed(const PagedView<T>& view) {
  return {view};
}

}  // namespace tilewright
