#pragma once

#include "tilewright/block/modifiers.hpp"
#include "tilewright/device/options.hpp"
#include "tilewright/device/planner/request.hpp"
#include "tilewright/tile/copies.hpp"

namespace tilewright {

/// The part that lets a composition follow `set_fast_math`. It adds the bf16 atoms to what is
/// compiled.
struct FastMath {};

}  // namespace tilewright

namespace tilewright::detail {

template <class T>
inline constexpr bool is_targets = false;
template <class... Members>
inline constexpr bool is_targets<Targets<Members...>> = true;

template <class T>
concept ChipTag = requires {
  T::chip;
};

template <class P>
concept PipelineList = requires {
  Pipelines(P::pipelines);
};

template <class S>
concept ScheduleList = requires {
  Schedules(S::schedules);
};

/// The parts of an operator. `With<Part>` replaces the one of Part's kind.
template <class P = pipeline::Auto, class S = schedule::Auto, class T = AllTargets,
          class C = tile::Copies, bool Fast = false>
struct Composition {
  using Pipeline = P;
  using Schedule = S;
  using TargetList = T;
  using Copies = C;
  static constexpr bool fast_math = Fast;

  template <class Part, bool RunsOnChips = false>
  struct With {
    static constexpr bool is_target = is_targets<Part> || (ChipTag<Part> && RunsOnChips);
    static constexpr bool is_pipeline = pipeline::Pipeline<Part> || PipelineList<Part>;
    static constexpr bool is_schedule = schedule::Schedule<Part> || ScheduleList<Part>;
    static constexpr bool is_copies = std::is_base_of_v<tile::Copies, Part>;
    static_assert(RunsOnChips || !ChipTag<Part>, "Only Gemm, GroupedGemm and launch take a chip.");
    static_assert(
        is_pipeline || is_schedule || is_targets<Part> || ChipTag<Part> || is_copies ||
            std::same_as<Part, FastMath>,
        "with<Part> takes a pipeline policy, a schedule, a tw::Targets<...> list, a chip, "
        "tw::FastMath or a type derived from tw::tile::Copies.");
    using Type =
        Composition<std::conditional_t<is_pipeline, Part, P>,
                    std::conditional_t<is_schedule, Part, S>,
                    std::conditional_t<is_target, Part, T>, std::conditional_t<is_copies, Part, C>,
                    Fast || std::same_as<Part, FastMath>>;
  };
};

/// Calls `function` with the policies that `part` stands for, as Pipelines.
template <class P, class Function>
auto with_pipelines(const P& part, const Function& function) {
  if constexpr (PipelineList<P>) {
    return function(Pipelines(P::pipelines));
  } else {
    return function(Pipelines(std::array{pipeline::detail::AnyPipeline(part)}));
  }
}

/// Calls `function` with the schedules that `part` stands for, as Schedules.
template <class S, class Function>
auto with_schedules(const S& part, const Function& function) {
  if constexpr (ScheduleList<S>) {
    return function(Schedules(S::schedules));
  } else {
    return function(Schedules(std::array{schedule::detail::AnySchedule(part)}));
  }
}

/// Returns the plan cache for these parts, or null if one has state that its plans might depend on.
template <class P, class S>
PlanCache* plan_cache() {
  using Planned = typename pipeline::detail::Planned<P>::Type;
  if constexpr (!std::same_as<Planned, P>) {
    return plan_cache<Planned, S>();
  } else if constexpr (std::is_empty_v<P> && std::is_empty_v<S>) {
    static constinit PlanCache cache;
    return &cache;
  } else {
    return nullptr;
  }
}

/// Builds the planner's request, for all the workers and the best of the composition's targets.
template <class Parts, class A, class B>
Result<PlanRequest> request_for(block::Workload work, const GemmOptions& options,
                                Pipelines pipelines, Schedules schedules) {
  using TargetList = typename Parts::TargetList;
  const Result<Forced> forced = Forced::of(options.choice, pipelines, schedules);
  TILEWRIGHT_TRY(forced.status());
  const Result<Isa> isa = TargetList::choose(options.context.isa);
  TILEWRIGHT_TRY(isa.status());
  const Result<int> available = options.context.resolved_threads();
  TILEWRIGHT_TRY(available.status());

  const auto threads = static_cast<int>(forced->workers.value_or(*available));
  work.batch_invariant = options.context.resolved_batch_invariant();
  block::Machine machine;
  TargetList::dispatch(*isa, [&]<class Target>(Target) {
    using Fast = typename Target::template AtomFor<bf16, bf16>;
    bool gains = false;
    if constexpr (Element<B>) {
      machine = block::Machine::of<Target, A, B>(caches(), threads);
      gains = Fast::depth > 1 && machine.operand != DType::bf16;
    } else {
      machine = block::Machine::of<Target, f32, f32>(caches(), threads);
      gains = arch::HasMatrixUnit<Fast> && work.suits_rounding();
    }
    work.fast_math = Parts::fast_math && gains && options.context.resolved_fast_math();
    if (work.fast_math) machine = block::Machine::of<Target, bf16, bf16>(caches(), threads);
    if (work.rounds_weights()) work.a.dtype = DType::bf16;
  });
  return PlanRequest{work, machine, threads, *forced, options.tuning, pipelines, schedules};
}

}  // namespace tilewright::detail
