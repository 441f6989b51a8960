#pragma once

#include "tilewright/core/checks.hpp"
#include "tilewright/runtime/row_shares.hpp"
#include "tilewright/tile/row.hpp"

// Helpers for the operators that work row by row.

namespace tilewright::ops::detail {

using tilewright::detail::for_each_share_on_target;
using tilewright::detail::rows_of;

/// Checks for floats with at least `rank` dimensions. An error quotes `shape` as the right form.
inline Status check_rows(std::string_view name, const AnyArray& array, int rank,
                         std::string_view shape) {
  TILEWRIGHT_TRY(tilewright::detail::check_array(name, array));
  if (array.layout().rank() >= rank) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(), "; it must be ", shape);
}

}  // namespace tilewright::ops::detail
