#pragma once

#include "tilewright/device/launcher.hpp"
#include "tilewright/epilogue/masks.hpp"
#include "tilewright/epilogue/reduction.hpp"
#include "tilewright/kernel/online_softmax.hpp"
#include "tilewright/schedule/ragged.hpp"

// Tile programs: operators that are written as what one worker does with one item of work.
// docs/new_operator.md is the tutorial.

namespace tilewright {

/// Two bodies, for items whose results overlap, as when several add to one row. `compute` leaves an
/// item's result in its `state`, and may run in any order. `commit` asks for the same state and
/// writes it out; it is called for one item at a time, in the schedule's order.
template <class Compute, class Commit>
struct InOrder {
  Compute compute;
  Commit commit;
};

template <class Compute, class Commit>
InOrder(Compute, Commit) -> InOrder<Compute, Commit>;

namespace detail {

/// Applies each part in turn to a composition. A part that is a whole composition replaces it.
template <class Parts, class... More>
struct Composed {
  using Type = Parts;
};

template <class Parts, class Next, class... More>
struct Composed<Parts, Next, More...>
    : Composed<typename Parts::template With<Next>::Type, More...> {};

template <class Parts, class P, class S, class T, class C, bool Fast, class... More>
struct Composed<Parts, Composition<P, S, T, C, Fast>, More...>
    : Composed<Composition<P, schedule::Auto, T, C, Fast>, More...> {};

template <class S>
concept Scheduling = schedule::Schedule<S> || ScheduleList<S>;

template <class... Chosen>
Result<LaunchPlan> process_launch(const auto& schedule, const Tiling& tiling, const auto& body,
                                  const LaunchOptions& options, bool runs) {
  static_assert(!(Scheduling<Chosen> || ...),
                "Give a launch its schedule as the first argument, and not as a part.");
  using Own = Launcher<typename Composed<Composition<>, Chosen...>::Type>;
  return with_schedules(schedule, [&](Schedules schedules) {
    if constexpr (requires { body.commit; }) {
      return Own(schedules, tiling, options, body.compute, typename Own::Body(body.commit))
          .process(runs);
    } else {
      return Own(schedules, tiling, options, body, std::nullopt).process(runs);
    }
  });
}

}  // namespace detail

/// Calls `body(worker, item)` for the items into which `schedule` cuts the work, on several
/// threads.
///
/// The body is first called for the same items with a worker that touches no memory, to size the
/// scratch, plan the products and check the shapes. So it must do nothing but call the worker, and
/// must do the same each time. On an error from that, nothing has been written.
///
/// Parts are those of a Gemm: a list of targets, a pipeline policy for the products, or FastMath.
template <class... Parts>
Status launch(const detail::Scheduling auto& schedule, const Tiling& tiling, const auto& body,
              const LaunchOptions& options = {}) {
  return detail::process_launch<Parts...>(schedule, tiling, body, options, true).status();
}

/// Launches with the schedule that the cost model expects to finish soonest.
template <class... Parts>
Status launch(const Tiling& tiling, const auto& body, const LaunchOptions& options = {}) {
  return launch<Parts...>(schedule::Auto{}, tiling, body, options);
}

/// Returns what `launch` would do with these arguments, or why it would refuse. It writes nothing.
template <class... Parts>
Result<LaunchPlan> plan_launch(const detail::Scheduling auto& schedule, const Tiling& tiling,
                               const auto& body, const LaunchOptions& options = {}) {
  return detail::process_launch<Parts...>(schedule, tiling, body, options, false);
}

template <class... Parts>
Result<LaunchPlan> plan_launch(const Tiling& tiling, const auto& body,
                               const LaunchOptions& options = {}) {
  return plan_launch<Parts...>(schedule::Auto{}, tiling, body, options);
}

}  // namespace tilewright
