#pragma once

#include "tilewright/core/scaled_array.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::block::detail {

/// A matrix whose rows lie in pages: the row mode walks a page, and a table gives the next page.
struct PagedMatrix {
  const void* data = nullptr;
  DType dtype = DType::f32;
  Layout<Nested<Mode<>, Indexed>, Mode<>> layout{};

  Index columns() const { return layout.mode<1>().extent; }
  Index column_stride() const { return layout.mode<1>().stride; }
  Mode<> page() const { return layout.mode<0>().inner; }

  /// Returns the leading rows of `rows` that lie in one page, or in evenly spaced pages of one row.
  /// T must match `dtype`.
  template <class T>
  Matrix<const T> run(Range rows) const {
    const Mode<> own = page().extent == 1 && rows.size > 1
                           ? evenly_spaced(rows)
                           : page().resized(std::min(rows.size, rows_to_page_end(rows.begin)));
    return {static_cast<const T*>(data) + layout(rows.begin, 0), Layout(own, layout.mode<1>())};
  }

  /// Whether each page is one contiguous row.
  bool has_row_pages() const { return page().extent == 1 && column_stride() == 1; }

  /// Whether some rows are each a page, and begin with no run that is long enough to be read in
  /// place.
  bool is_scattered(Range rows) const {
    constexpr Index shortest_run = 16;
    const Range first = rows.part(0, shortest_run);
    return has_row_pages() && first.size > 1 && evenly_spaced(first).extent < first.size;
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

 private:
  /// Sequences that take their slots in turn leave such runs, and one that is alone a single run.
  Mode<> evenly_spaced(Range rows) const {
    const Indexed& pages = layout.mode<0>().outer;
    const Index stride = pages(rows.begin + 1) - pages(rows.begin);
    if (stride <= 0) return {1, 0};
    Index row = rows.begin + 2;
    while (row < rows.end() && pages(row) - pages(row - 1) == stride) ++row;
    return {row - rows.begin, stride};
  }
};

/// Some rows of a paged matrix. If it has scales, they are one column, paged in the same way.
struct PagedRows {
  PagedMatrix values;
  PagedMatrix scales;
  Range rows;

  bool has_scales() const { return scales.data != nullptr; }
};

/// Paged rows, and the same rows of the matrices that follow theirs along one axis.
struct PagedSource : PagedRows {
  Index matrices = 1;
  Index value_stride = 0;  ///< In bytes, from one matrix to the next.
  Index scale_stride = 0;
  Index pool_pages = 1;

  /// Points `to`, which has the same layouts, at some rows of one of the matrices.
  void select(Range part, Index matrix, PagedRows& to) const {
    to.rows = {rows.begin + part.begin, part.size};
    to.values.data = static_cast<const std::byte*>(values.data) + matrix * value_stride;
    to.scales.data = static_cast<const std::byte*>(scales.data) + matrix * scale_stride;
  }

  /// Checks that every page that holds one of these rows is in the pool.
  Status check_pages(Range part) const {
    const auto& [page, table, extent] = values.layout.mode<0>();
    for (Index row = rows.begin + part.begin; row < rows.begin + part.end();
         row += values.rows_to_page_end(row)) {
      const Index number = table.table[row / page.extent * table.table_stride];
      if (number >= 0 && number < pool_pages) continue;
      return invalid_value("entry ", row / page.extent, " of a list of pages is ", number,
                           "; it must be at least 0 and less than the pool's ", pool_pages);
    }
    return {};
  }
};

}  // namespace tilewright::block::detail
