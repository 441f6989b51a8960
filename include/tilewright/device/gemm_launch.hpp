#pragma once

#include "tilewright/block/main_loop.hpp"

#include "tilewright/device/composition.hpp"
#include "tilewright/device/gemm_arguments.hpp"
#include "tilewright/device/launch_memory.hpp"
#include "tilewright/device/workers.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"
#include "tilewright/kernel/gemm_kernel.hpp"

namespace tilewright::detail {

/// Several groups are described by the first, which is the largest.
inline CallFacts facts_of(std::span<const Job> jobs, bool grouped) {
  const kernel::detail::GemmRecipe& first = jobs.front().recipe;
  const block::Workload& work = first.work;
  CallFacts facts{grouped ? "grouped_gemm" : "gemm",
                  work.shape,
                  grouped ? std::ssize(jobs) : work.batches,
                  name_of(work.a.dtype),
                  work.encoding ? work.encoding->format : name_of(work.b.dtype),
                  first.pipeline,
                  first.schedule,
                  0,
                  0};
  facts.isa = name_of(first.isa);
  facts.multiplied = work.multiplied();
  for (const Job& job : jobs) {
    facts.operations += job.recipe.work.operations();
    facts.bytes += job.recipe.work.bytes_moved();
  }
  return facts;
}

/// Calls its second argument with the arguments of a group.
template <class Call>
using GroupCalls = FunctionRef<void(Index, FunctionRef<void(const Call&)>)>;

/// Runs planned products on an executor's threads. Call is their GemmArguments.
template <class Parts, class Call>
class Launch {
 public:
  /// Everything is borrowed.
  Launch(std::span<const Job> jobs, const LaunchMemory& memory, GroupCalls<Call> groups,
         Schedules schedules, const typename Parts::Pipeline& pipeline)
      : jobs_(jobs), memory_(memory), groups_(groups), schedules_(schedules), pipeline_(pipeline) {}

  /// Without a `workspace`, the calling thread's own is used.
  Status run(const Context& context, bool grouped, std::byte* workspace) const {
    return with_workers(
        context, memory_.workers(), memory_.bytes(), workspace,
        [&] { return facts_of(jobs_, grouped); },
        [&](const Workers& workers, std::byte* memory) { run_on(workers, memory, false); });
  }

  /// With `prepared`, `memory` still has the copies of the operands that the jobs need.
  void run_on(const Workers& workers, std::byte* memory, bool prepared) const {
    double prepared_elements = 0;
    for (const Job& job : jobs_) {
      if (job.shares.size == 0) continue;
      kernel::detail::GemmKernel::prepare(job.recipe, memory + job.offset);
      if (!prepared) prepared_elements += job.recipe.prepared_elements();
    }
    if (prepared_elements > elements_worth_sharing) {
      workers.run(
          [&](int worker, Tracer tracer) { prepare(worker, memory_.workers(), tracer, memory); });
    } else if (prepared_elements > 0) {
      prepare(0, 1, Tracer{workers.timelines}, memory);
    }

    block::detail::PanelRing ring = memory_.make_ring(memory);
    kernel::detail::ShareQueue queue(memory_.workers());
    workers.run([*this, memory, &ring, &queue, chore = workers.chore](int worker, Tracer tracer) {
      const Job* job = jobs_.data();
      for (Index share = worker; share < memory_.shares();) {
        while (job->shares.end() <= share) ++job;
        const block::detail::WorkerContext worker_context{memory + memory_.worker_offset(worker),
                                                          &ring, job->group, tracer, chore};
        groups_(job->group, [&](const Call& call) {
          share = run_job(*job, call, worker_context, memory + job->offset, share, queue);
        });
      }
    });
  }

 private:
  void prepare(int worker, int workers, Tracer tracer, std::byte* memory) const {
    tracer.enter(Phase::pack);
    for (const Job& job : jobs_) {
      if (job.shares.size == 0 || job.recipe.prepared_elements() == 0) continue;
      // A large share is prepared in pieces, so that the call can be interrupted between them.
      const auto pieces = 1 + static_cast<Index>(job.recipe.prepared_elements() / elements_a_piece);
      groups_(job.group, [&](const Call& call) {
        for (Index piece = 0; piece < pieces; ++piece) {
          if (piece > 0) check_interrupt();
          call.template prepare<Parts>(job.recipe, memory + job.offset, worker * pieces + piece,
                                       workers * pieces);
        }
      });
    }
  }

  /// Returns the first share that this worker claims of a later job.
  Index run_job(const Job& job, const Call& call,
                const block::detail::WorkerContext& worker_context, std::byte* shared, Index share,
                kernel::detail::ShareQueue& queue) const {
    const kernel::detail::GemmRecipe& recipe = job.recipe;
    auto writer = call.writer(recipe.blocking.transposed);
    const auto finished = [&]([[maybe_unused]] const Place& place) {
      if constexpr (requires { pipeline_.on_finished; })
        pipeline_.on_finished(writer.in_output(place));
    };

    kernel::detail::GemmKernel kernel(recipe, schedules_.data()[recipe.schedule_number], job.shares,
                                      call.out.layout(), shared, worker_context.scratch);
    call.template with_multiplier<Parts>(
        recipe, shared, worker_context, [&](block::detail::Multiplier& multiplier) {
          block::detail::MainLoop<typename Parts::TargetList, decltype(writer)> loop(
              multiplier, recipe.work.products, writer, recipe.isa, recipe.blocking, recipe.scratch,
              worker_context);
          share = kernel.run(loop, share, queue, finished);
        });
    return share;
  }

  /// Fewer are prepared by the caller alone, in less time than it takes to hand them over.
  static constexpr double elements_worth_sharing = 16384;
  static constexpr double elements_a_piece = 1 << 22;

  std::span<const Job> jobs_;
  const LaunchMemory& memory_;
  GroupCalls<Call> groups_;
  Schedules schedules_;
  const typename Parts::Pipeline& pipeline_;
};

}  // namespace tilewright::detail
