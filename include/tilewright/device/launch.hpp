#pragma once

#include "tilewright/block/main_loop.hpp"
#include "tilewright/device/call_trace.hpp"
#include "tilewright/device/composition.hpp"
#include "tilewright/device/gemm_arguments.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"
#include "tilewright/kernel/gemm_kernel.hpp"
#include "tilewright/runtime/workspace.hpp"

namespace tilewright::detail {

/// Runs planned products on an executor's threads. Call is their GemmArguments.
template <class Parts, class Call>
class Launch {
 public:
  /// Calls its second argument with the arguments of a group.
  using Groups = FunctionRef<void(Index, FunctionRef<void(const Call&)>)>;

  /// Everything is borrowed.
  Launch(std::span<const Job> jobs, const LaunchMemory& memory, Groups groups, Schedules schedules,
         const typename Parts::Pipeline& pipeline)
      : jobs_(jobs), memory_(memory), groups_(groups), schedules_(schedules), pipeline_(pipeline) {}

  /// Without a `workspace`, the calling thread's own is used.
  Status run(const Context& context, bool grouped, std::byte* workspace) const {
    const Result<Executor*> executor = context.resolved_executor();
    TILEWRIGHT_TRY(executor.status());
    const Result<bool> traced = TraceFile::instance().wanted();
    TILEWRIGHT_TRY(traced.status());
    if (memory_.workers() == 0) return {};

    const auto run_in = [&](std::byte* memory) {
      CallTrace trace(*traced, memory_.workers());
      run_workers(**executor, memory, trace);
      trace.finish(jobs_, grouped);
    };
    if (workspace == nullptr) return with_workspace(memory_.bytes(), run_in);
    run_in(workspace);
    return {};
  }

 private:
  void run_workers(Executor& executor, std::byte* memory, CallTrace& trace) const {
    // Captured by value, as each pointer that a worker follows is a miss in this core's cache.
    const auto on_each_worker = [&](const auto& function) {
      const auto task = [function, timelines = trace.timelines()](int worker) {
        const Tracer tracer{timelines != nullptr ? timelines + worker : nullptr};
        function(worker, tracer);
        tracer.enter(Phase::wait);
      };
      memory_.workers() == 1 ? task(0) : executor.run(memory_.workers(), task);
    };

    double prepared_elements = 0;
    for (const Job& job : jobs_) {
      if (job.shares.size == 0) continue;
      kernel::detail::GemmKernel::prepare(job.recipe, memory + job.offset);
      prepared_elements += job.recipe.prepared_elements();
    }
    if (prepared_elements > elements_worth_sharing) {
      on_each_worker(
          [&](int worker, Tracer tracer) { prepare(worker, memory_.workers(), tracer, memory); });
    } else if (prepared_elements > 0) {
      prepare(0, 1, Tracer{trace.timelines()}, memory);
    }

    block::detail::PanelRing ring = memory_.make_ring(memory);
    kernel::detail::ShareQueue queue(memory_.workers());
    on_each_worker([*this, memory, &ring, &queue](int worker, Tracer tracer) {
      const Job* job = jobs_.data();
      for (Index share = worker; share < memory_.shares();) {
        while (job->shares.end() <= share) ++job;
        const block::detail::Station station{memory + memory_.worker_offset(worker), &ring,
                                             job->group, tracer};
        groups_(job->group, [&](const Call& call) {
          share = run_job(*job, call, station, memory + job->offset, share, queue);
        });
      }
    });
  }

  void prepare(int worker, int workers, Tracer tracer, std::byte* memory) const {
    tracer.enter(Phase::pack);
    for (const Job& job : jobs_) {
      if (job.shares.size == 0 || !job.recipe.prepares()) continue;
      groups_(job.group, [&](const Call& call) {
        call.template prepare<Parts>(job.recipe, memory + job.offset, worker, workers);
      });
    }
  }

  /// Returns the first share that this worker claims of a later job.
  Index run_job(const Job& job, const Call& call, const block::detail::Station& station,
                std::byte* shared, Index share, kernel::detail::ShareQueue& queue) const {
    const kernel::detail::GemmRecipe& recipe = job.recipe;
    auto writer = call.writer(recipe.blocking.transposed);
    const auto finished = [&]([[maybe_unused]] const Place& place) {
      if constexpr (requires { pipeline_.on_finished; })
        pipeline_.on_finished(writer.in_output(place));
    };

    kernel::detail::GemmKernel kernel(recipe, schedules_.data()[recipe.schedule_number], job.shares,
                                      call.out.layout(), shared, station.scratch);
    call.template with_multiplier<Parts>(
        recipe, shared, station, [&](block::detail::Multiplier& multiplier) {
          block::detail::MainLoop<typename Parts::TargetList, decltype(writer)> loop(
              multiplier, recipe.work.products, writer, recipe.isa, recipe.blocking, recipe.scratch,
              station);
          share = kernel.run(loop, share, queue, finished);
        });
    return share;
  }

  /// Fewer are prepared by the caller alone, in less time than it takes to hand them over.
  static constexpr double elements_worth_sharing = 16384;

  std::span<const Job> jobs_;
  const LaunchMemory& memory_;
  Groups groups_;
  Schedules schedules_;
  const typename Parts::Pipeline& pipeline_;
};

}  // namespace tilewright::detail
