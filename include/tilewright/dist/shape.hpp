#pragma once

#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::dist::detail {

/// The shape of a tensor of [first, ..., columns], which the ranks divide along its first axis.
struct Shape {
  ArrayLayout layout;

  Index first() const { return layout.extent(first_axis()); }

  /// Returns how many rows one index of the first axis covers.
  Index unit() const {
    Index rows = 1;
    for (int axis = 1; axis < first_axis(); ++axis) rows *= layout.extent(axis);
    return rows;
  }

  /// Returns a contiguous shape with other extents for the first and last axes.
  Shape with(Index steps, Index columns) const {
    return {tilewright::detail::contiguous_layout(layout.rank(), [&](int axis) {
      return axis == 0 ? columns : axis == first_axis() ? steps : layout.extent(axis);
    })};
  }

  Shape with_columns(Index columns) const { return with(first(), columns); }

  /// Returns text such as "[*, 8]", for shapes whose first extent may differ between ranks.
  std::string text_without_first() const {
    const std::string text = layout.shape_text();
    return "[*" + text.substr(text.find_first_of(",]"));
  }

 private:
  int first_axis() const { return std::max(layout.rank() - 1, 1); }
};

inline Status check_has_rows(std::string_view name, const AnyArray& array) {
  if (array.layout().rank() >= 2) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(),
                       "; it must be [rows, ..., size]");
}

}  // namespace tilewright::dist::detail
