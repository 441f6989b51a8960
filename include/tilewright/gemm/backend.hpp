#pragma once

#include "tilewright/device/gemm_launch.hpp"
#include "tilewright/epilogue/reduction.hpp"
#include "tilewright/gemm/last_plan.hpp"
#include "tilewright/schedule/grouped.hpp"

namespace tilewright::detail {

/// How a Gemm or a GroupedGemm plans and launches on its kind of target. This is the CPUs';
/// aicore/device/backend.hpp has the same members for a chip.
template <class A, class B, class Parts, class Target = typename Parts::TargetList>
class Backend {
  static_assert(is_targets<Target>, "To run on a chip, include tilewright/aicore.hpp.");

  using Pipeline = typename Parts::Pipeline;
  using Schedule = typename Parts::Schedule;
  using GemmRecipe = kernel::detail::GemmRecipe;

 public:
  static constexpr Reductions reductions = Reductions::allowed;

  GemmOptions options;
  Pipeline pipeline;
  Schedule schedule;

  template <class Call>
  Result<GemmRecipe> recipe(const Call& call) const {
    return recipe_for(call.workload());
  }

  /// Calls `use` with a plan that lasts only for that call. It may be this thread's last plan.
  template <class Call>
  Status with_plan(const Call& call, FunctionRef<Status(const GemmPlan&)> use) const {
    return with_plan_for(call.workload(), use);
  }

  /// Fills `jobs` in running order, and returns how many workers they are worth.
  template <class Call>
  Result<int> plan_groups(std::span<GemmJob> jobs, GroupCalls<Call> groups,
                          bool depth_varies) const {
    const auto workload = [&](Index group) {
      block::Workload work;
      groups(group, [&](const Call& call) { work = call.workload(); });
      return work;
    };
    return with_schedules(schedule, [&](Schedules schedules) {
      return plan_workloads(jobs, workload, schedules, depth_varies);
    });
  }

  static Status check_target(const GemmRecipe& recipe) {
    if (recipe.chip.empty() && Target::dispatch(recipe.isa, [](auto /*target*/) {})) return {};
    return refuse_target(recipe);
  }

  /// Runs planned jobs. Without a `workspace`, the calling thread's own is used.
  template <class Call>
  Status launch(std::span<const GemmJob> jobs, const GemmMemory& memory, GroupCalls<Call> groups,
                bool grouped, std::byte* workspace) const {
    return with_schedules(schedule, [&](Schedules schedules) {
      return GemmLaunch<Parts, Call>(jobs, memory, groups, schedules, pipeline)
          .run(options.context, grouped, workspace);
    });
  }

 private:
  Status with_plan_for(const block::Workload& work,
                       FunctionRef<Status(const GemmPlan&)> use) const {
    thread_local LastPlan last;
    if (plan_cache<Pipeline, Schedule>() != nullptr && last.serves(options)) {
      return last.with(
          work, options, [&] { return recipe_for(work); }, use);
    }
    const auto made = recipe_for(work);
    return made.ok() ? use(GemmPlan(*made)) : made.status();
  }

  Result<GemmRecipe> recipe_for(const block::Workload& work) const {
    return with_pipelines(pipeline, [&](Pipelines pipelines) {
      return with_schedules(schedule, [&](Schedules schedules) -> Result<GemmRecipe> {
        const auto request = request_for<Parts, A, B>(work, options, pipelines, schedules);
        TILEWRIGHT_TRY(request.status());
        return request->recipe(plan_cache<Pipeline, Schedule>());
      });
    });
  }

  Result<int> plan_workloads(std::span<GemmJob> jobs, FunctionRef<block::Workload(Index)> workload,
                             Schedules schedules, bool depth_varies) const {
    using tilewright::schedule::detail::GroupLoad;
    return with_pipelines(pipeline, [&](Pipelines pipelines) -> Result<int> {
      Result<PlanRequest> request = request_for<Parts, A, B>({}, options, pipelines, schedules);
      TILEWRIGHT_TRY(request.status());
      request->depth_varies = depth_varies;
      if (depth_varies) request->tuning = nullptr;
      int workers = request->most_workers;
      TILEWRIGHT_TRY(with_table<GroupLoad>(std::ssize(jobs), [&](std::span<GroupLoad> loads) {
        double total = 0;
        for (Index group = 0; GroupLoad & load : loads) {
          const double cycles = least_cycles(workload(group), request->machine);
          load = {group++, static_cast<Index>(std::min(cycles, 0x1p40))};
          total += cycles;
        }
        if (!options.choice.workers) workers = useful_workers(total, workers);
        tilewright::schedule::detail::balance_groups(loads, workers);

        const block::Workload modes = request->work;
        for (std::size_t i = 0; i < loads.size(); ++i) {
          request->work = workload(loads[i].group);
          request->work.batch_invariant = modes.batch_invariant;
          request->work.fast_math = modes.fast_math;
          request->most_workers = static_cast<int>(loads[i].workers);
          const auto recipe = request->recipe(plan_cache<Pipeline, Schedule>());
          TILEWRIGHT_TRY(recipe.status());
          std::construct_at(&jobs[i], GemmJob(*recipe, loads[i].group));
        }
        return Status();
      }));
      return workers;
    });
  }
};

}  // namespace tilewright::detail
