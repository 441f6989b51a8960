#pragma once

#include "tilewright/device/inspector.hpp"
#include "tilewright/ops/explain.hpp"

namespace tilewright::ops::detail {

/// Calls a function with an Inspector in force on this thread.
inline Status inspect(tilewright::detail::Inspector& inspector, FunctionRef<Status()> call) {
  struct Scope {
    tilewright::detail::Inspector* outer;
    ~Scope() { tilewright::detail::inspector = outer; }
  };
  const Scope scope{std::exchange(tilewright::detail::inspector, &inspector)};
  return call();
}

/// Returns a launch's decisions. A ragged schedule is named stream_k if it splits blocks, and
/// otherwise data_parallel, as a caller would ask for it.
inline Choice choice_of(const tilewright::detail::LaunchRecord& launch) {
  const Tiling& tiling = launch.plan.tiling;
  const bool splits = launch.schedule.outline(launch.grid).shared_slots > 0;
  return {.schedule = !launch.schedule.is_ragged() ? launch.plan.schedule
                      : splits                     ? "stream_k"
                                                   : "data_parallel",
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
