#pragma once

#include "tilewright/core/scope_exit.hpp"
#include "tilewright/device/inspector.hpp"
#include "tilewright/ops/explain.hpp"

namespace tilewright::ops::detail {

/// Calls a function with an Inspector in force on this thread.
inline Status inspect(const tilewright::detail::Inspector& inspector, FunctionRef<Status()> call) {
  TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
  const auto* const outer = std::exchange(tilewright::detail::inspector, &inspector);
  const tilewright::detail::ScopeExit restore([outer] { tilewright::detail::inspector = outer; });
  return call();
}

inline Choice choice_of(const tilewright::detail::LaunchRecord& launch) {
  const Tiling& tiling = launch.plan.tiling;
  return {.schedule = launch.plan.schedule,
          .block = GemmShape{tiling.rows.step(), tiling.columns.step(), tiling.depth.step()},
          .swizzle = launch.grid.swizzle,
          .workers = launch.plan.workers};
}

inline Status refuse_call_without_launch() {
  return invalid_value(
      "the call launches no tile program, such as attention, an FFN or a MoE; a product is "
      "explained and tuned by its shape");
}

}  // namespace tilewright::ops::detail
