#pragma once

#include "tilewright/device/graph.hpp"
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
    : Composed<typename Parts::template With<Next, true>::Type, More...> {};

template <class Parts, class P, class S, class T, class C, bool Fast, class... More>
struct Composed<Parts, Composition<P, S, T, C, Fast>, More...>
    : Composed<Composition<P, schedule::Auto, T, C, Fast>, More...> {};

template <class S>
concept Scheduling = schedule::Schedule<S> || ScheduleList<S>;

template <class... Chosen>
using PartsOf = typename Composed<Composition<>, Chosen...>::Type;

template <class... Chosen>
auto with_launcher(const auto& schedule, const Tiling& tiling, const auto& body,
                   const LaunchOptions& options, const auto& use) {
  static_assert(!(Scheduling<Chosen> || ...),
                "Give a launch its schedule as the first argument, and not as a part.");
  using Own = Launcher<PartsOf<Chosen...>>;
  return with_schedules(schedule, [&](Schedules schedules) {
    if constexpr (requires { body.commit; }) {
      return use(Own(schedules, tiling, options, body.compute, typename Own::Body(body.commit)));
    } else {
      return use(Own(schedules, tiling, options, body, std::nullopt));
    }
  });
}

template <class... Chosen>
Result<LaunchPlan> process_launch(const auto& schedule, const Tiling& tiling, const auto& body,
                                  const LaunchOptions& options, bool runs) {
  return with_launcher<Chosen...>(schedule, tiling, body, options,
                                  [&](auto&& launcher) { return launcher.process(runs); });
}

/// Plans a launch to be run later. The result borrows `schedule`.
template <class... Chosen>
auto keep_launch(const auto& schedule, const Tiling& tiling, const auto& body,
                 const LaunchOptions& options, bool is_to_run = false) {
  return with_launcher<Chosen...>(schedule, tiling, body, options,
                                  [&](auto&& launcher) { return launcher.plan(is_to_run); });
}

/// A tile program in a graph.
template <class Parts>
class ProgramNode final : public GraphNode {
  using Body = typename PlannedLaunch<Parts>::Body;

 public:
  /// Both are borrowed.
  ProgramNode(const PlannedLaunch<Parts>& planned, Body body) : planned_(planned), body_(body) {}

  NodeNeeds needs() const override { return NodeNeeds::of(planned_.memory()); }
  Footprint footprint(int /*stage*/, int task) const override {
    return planned_.footprint(task, body_);
  }
  void run(int /*stage*/, int task, const TaskMemory& memory, Tracer tracer) override {
    planned_.run_worker(task, memory, tracer, body_);
  }

 private:
  const PlannedLaunch<Parts>& planned_;
  Body body_;
};

/// Adds a tile program that uses only `arrays` to a graph, which keeps a copy of the body.
template <class... Chosen>
Status record_launch(Graph& graph, const GraphArrays& arrays, const auto& schedule,
                     const Tiling& tiling, const auto& given_body, LaunchOptions options) {
  options.context = options.context.settled();
  options.kind.name = graph.keep(std::string(options.kind.name));
  const auto& body = graph.keep(given_body);
  auto made = keep_launch<Chosen...>(graph.keep(schedule), tiling, body, options);
  TILEWRIGHT_TRY(made.status());
  const auto& planned = graph.keep(std::move(*made));
  constexpr bool commits = requires { body.commit; };
  if constexpr (!commits) {
    if (!planned.plan().shares_products) {
      graph.add(arrays, graph.make<ProgramNode<PartsOf<Chosen...>>>(planned, body));
      return {};
    }
  }
  graph.add_call(arrays, [&planned, &body, context = options.context] {
    return with_workers(
        context, planned.plan().workers, planned.plan().workspace_bytes, nullptr,
        [&] { return planned.facts(); },
        [&](const Workers& workers, std::byte* workspace) {
          if constexpr (commits) {
            planned.run_on(workers, workspace, body.compute, body.commit);
          } else {
            planned.run_on(workers, workspace, body);
          }
        });
  });
  return {};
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
/// With a chip of tilewright/aicore.hpp, the program runs on the model of that chip.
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

/// Adds to `graph` what `launch` would run. The graph keeps a copy of the body, so whatever that
/// refers to must outlive the graph. It does not know the body's arrays, and so runs the program
/// after all that it has recorded before, and before all that it records later.
template <class... Parts>
Status record(Graph& graph, const detail::Scheduling auto& schedule, const Tiling& tiling,
              const auto& body, const LaunchOptions& options = {}) {
  return detail::record_launch<Parts...>(graph, GraphArrays::unknown(), schedule, tiling, body,
                                         options);
}

template <class... Parts>
Status record(Graph& graph, const Tiling& tiling, const auto& body,
              const LaunchOptions& options = {}) {
  return record<Parts...>(graph, schedule::Auto{}, tiling, body, options);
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
