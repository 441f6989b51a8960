#pragma once

#include "tilewright/core/scaled_array.hpp"

namespace tilewright::block::detail {

/// A matrix whose rows lie in pages: the row mode walks a page, and a table gives the next page.
struct PagedMatrix {
  const void* data = nullptr;
  DType dtype = DType::f32;
  Layout<Nested<Mode<>, Indexed>, Mode<>> layout{};

  Index columns() const { return layout.mode<1>().extent; }
  Index column_stride() const { return layout.mode<1>().stride; }
  Mode<> page() const { return layout.mode<0>().inner; }

  /// Returns the leading rows of `rows` that lie in one page. T must match `dtype`.
  template <class T>
  Matrix<const T> run(Range rows) const {
    const Index count = std::min(rows.size, rows_to_page_end(rows.begin));
    return {static_cast<const T*>(data) + layout(rows.begin, 0),
            Layout(page().resized(count), layout.mode<1>())};
  }

  Index rows_to_page_end(Index row) const { return page().extent - row % page().extent; }

  /// Calls `function(run, rows before it)` for each run of `rows`.
  template <class T, class Function>
  void for_each_run(Range rows, const Function& function) const {
    for (Index done = 0; done < rows.size;) {
      const Matrix<const T> own = run<T>(rows.part(done, rows.size));
      function(own, std::exchange(done, done + own.rows()));
    }
  }
};

/// Some rows of a paged matrix. If it has scales, they are one column, paged in the same way.
struct PagedRows {
  PagedMatrix values;
  PagedMatrix scales;
  Range rows;

  bool has_scales() const { return scales.data != nullptr; }
};

}  // namespace tilewright::block::detail
