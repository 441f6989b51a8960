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
  using A = typename Call::A;
  using B = typename Call::B;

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

    bool any_repacks = false;
    for (const Job& job : jobs_) {
      if (job.shares.size == 0) continue;
      kernel::detail::GemmKernel::prepare(job.recipe, memory + job.offset);
      any_repacks |= block::detail::repacks(job.recipe.blocking);
    }
    if (any_repacks)
      on_each_worker([&](int worker, Tracer tracer) { repack(worker, tracer, memory); });

    block::detail::PanelRing ring = memory_.make_ring(memory);
    kernel::detail::ShareQueue queue(memory_.workers());
    on_each_worker([*this, memory, &ring, &queue](int worker, Tracer tracer) {
      const Job* job = jobs_.data();
      for (Index share = worker; share < memory_.shares();) {
        while (job->shares.end() <= share) ++job;
        const block::detail::Station station{memory + memory_.worker_offset(worker), &ring,
                                             job->group, tracer};
        groups_(job->group, [&](const Call& call) {
          const auto run = [&](const Call& operands) {
            share = run_job(*job, operands, station, memory + job->offset, share, queue);
          };
          if (!block::detail::repacks(job->recipe.blocking)) return run(call);
          run(call.repacked(job->recipe, memory + job->offset,
                            [](const block::detail::Repacked&) {}));
        });
      }
    });
  }

  void repack(int worker, Tracer tracer, std::byte* memory) const {
    tracer.enter(Phase::pack);
    for (const Job& job : jobs_) {
      if (job.shares.size == 0) continue;
      groups_(job.group, [&](const Call& call) {
        call.repacked(job.recipe, memory + job.offset, [&](const block::detail::Repacked& copy) {
          copy.fill(worker, memory_.workers());
        });
      });
    }
  }

  /// Returns the first share that this worker claims of a later job.
  Index run_job(const Job& job, const Call& call, const block::detail::Station& station,
                std::byte* shared, Index share, kernel::detail::ShareQueue& queue) const {
    const kernel::detail::GemmRecipe& recipe = job.recipe;
    const auto writer = call.writer(recipe.blocking.transposed);
    const auto finished = [&]([[maybe_unused]] const Place& place) {
      if constexpr (requires { pipeline_.on_finished; })
        pipeline_.on_finished(writer.in_output(place));
    };

    kernel::detail::GemmKernel kernel(recipe, schedules_.data()[recipe.schedule_number], job.shares,
                                      call.out.layout(), shared, station.scratch);
    const auto run_loop = [&]<class Left, class Source>(const Array<const Left>& a,
                                                        const block::detail::Products<Source>& b) {
      Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
        block::detail::MainLoop<typename Target::template AtomFor<A, B>, Left, Source,
                                std::remove_const_t<decltype(writer)>, typename Parts::Copies>
            loop(a, b, writer, recipe.blocking, recipe.scratch, station);
        share = kernel.run(loop, share, queue, finished);
      });
    };
    if constexpr (!Call::packed) {
      if (recipe.blocking.transposed) {
        run_loop(call.b[0].transposed(), products_of(call.a.transposed()));
        return share;
      }
    }
    run_loop(call.a, call.b);
    return share;
  }

  std::span<const Job> jobs_;
  const LaunchMemory& memory_;
  Groups groups_;
  Schedules schedules_;
  const typename Parts::Pipeline& pipeline_;
};

}  // namespace tilewright::detail
