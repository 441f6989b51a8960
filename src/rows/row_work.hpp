#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/device/checks.hpp"
#include "tilewright/device/context.hpp"
#include "tilewright/tile/row.hpp"

// What the operators that go row by row share.

namespace tilewright::ops::detail {

inline Index rows_of(const AnyArray& array) { return array.layout().batch_count() * array.rows(); }

/// Calls `function(target, share)` for shares of `count` items, each of which touches `bytes`.
template <class Function>
Status for_each_share_on_target(const Context& context, Index count, Index bytes,
                                const Function& function) {
  const Result<Isa> isa = AllTargets::choose(context.isa);
  TILEWRIGHT_TRY(isa.status());
  return tilewright::detail::for_each_share(context, count, 1, count * bytes, [&](Range share) {
    tilewright::detail::on_target<AllTargets>(*isa, [&](auto target) { function(target, share); });
  });
}

/// For floats with at least `rank` dimensions, which an error describes as `shape`.
inline Status check_rows(std::string_view name, const AnyArray& array, int rank,
                         std::string_view shape) {
  TILEWRIGHT_TRY(tilewright::detail::check_array(name, array));
  if (array.layout().rank() >= rank) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(), "; it must be ", shape);
}

}  // namespace tilewright::ops::detail
