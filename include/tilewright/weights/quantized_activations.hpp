#pragma once

#include "tilewright/block/activation_rows.hpp"
#include "tilewright/core/checks.hpp"

namespace tilewright {

/// Activations that are bytes already, each of which stands for (value - zero point) × scale. They
/// own nothing.
struct QuantizedActivations {
  AnyArray values;  ///< [..., M, K], of i8 or u8.

  /// Floats and integers that broadcast to [..., M, groups].
  AnyArray scales;
  std::optional<AnyArray> zero_points{};

  /// The columns that share a scale; the last group may be shorter. 0 or -1 means a whole row.
  Index group_size = 0;
};

namespace detail {

inline block::detail::RowScales scales_of(const QuantizedActivations& x) {
  const bool whole_rows = x.group_size == 0 || x.group_size == -1;
  return {x.scales, x.zero_points,
          whole_rows ? std::max<Index>(x.values.columns(), 1) : x.group_size};
}

inline Status check_row_scales(const AnyArray& values, const block::detail::RowScales& scales) {
  TILEWRIGHT_TRY(check_array("x", values, Kinds::bytes));
  if (scales.group_size < 1 || scales.group_size > max_elements)
    return invalid_value("group_size is ", scales.group_size, "; it must be from 1 to 2^52");
  ArrayLayout shape = values.layout();
  shape.set(0, std::max<Index>(ceil_div(values.columns(), scales.group_size), 1), 0);
  const auto check = [&](std::string_view name, const AnyArray& array, Kinds kinds) {
    TILEWRIGHT_TRY(check_array(name, array, kinds));
    if (broadcasts(array.layout(), shape)) return Status();
    return invalid_value(name, " has shape ", array.layout().shape_text(),
                         "; it must broadcast to ", shape.shape_text(), ", for x of ",
                         values.layout().shape_text());
  };
  TILEWRIGHT_TRY(check("x's scales", scales.scales, Kinds::floats));
  return scales.zero_points ? check("x's zero points", *scales.zero_points, Kinds::integers)
                            : Status();
}

}  // namespace detail
}  // namespace tilewright
