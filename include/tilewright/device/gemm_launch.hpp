#pragma once

#include "tilewright/block/main_loop.hpp"

#include "tilewright/device/composition.hpp"
#include "tilewright/device/gemm_arguments.hpp"
#include "tilewright/device/gemm_jobs.hpp"
#include "tilewright/device/workers.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"
#include "tilewright/kernel/gemm_kernel.hpp"

namespace tilewright::detail {

/// Describes a launch for the trace. Several groups take the shape of the first, the largest.
inline CallFacts facts_of(std::span<const GemmJob> jobs, bool grouped) {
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
  for (const GemmJob& job : jobs) {
    facts.operations += job.recipe.work.operations();
    facts.bytes += job.recipe.work.bytes_moved();
  }
  return facts;
}

/// Given a group's number and a callback, calls that with the group's arguments.
template <class Call>
using GroupCalls = FunctionRef<void(Index, FunctionRef<void(const Call&)>)>;

/// Runs planned products on an executor's threads. Call is their GemmArguments.
template <class Parts, class Call>
class GemmLaunch {
 public:
  /// Everything is borrowed.
  GemmLaunch(std::span<const GemmJob> jobs, const GemmMemory& memory, GroupCalls<Call> groups,
             Schedules schedules, const typename Parts::Pipeline& pipeline)
      : jobs_(jobs), memory_(memory), groups_(groups), schedules_(schedules), pipeline_(pipeline) {}

  /// Runs the jobs. Without a `workspace`, the calling thread's own is used.
  Status run(const Context& context, bool grouped, std::byte* workspace) const {
    return with_workers(
        context, memory_.workers(), memory_.bytes(), workspace,
        [&] { return facts_of(jobs_, grouped); },
        [&](const Workers& workers, std::byte* memory) { run_on(workers, memory, false); });
  }

  /// Runs the jobs on `workers`. If `prepared`, `workspace` already holds the operands' copies.
  void run_on(const Workers& workers, std::byte* workspace, bool prepared) const {
    const TaskMemory first = memory_.in(workspace, 0);
    if (!prepared && memory_.shared_elements() > elements_worth_sharing) {
      workers.run(
          [&](int worker, Tracer tracer) { prepare(worker, memory_.workers(), first, tracer); });
    } else if (!prepared && memory_.shared_elements() > 0) {
      prepare(0, 1, first, Tracer{workers.timelines});
    }

    memory_.clear_counters(workspace);
    block::detail::PanelRing ring = memory_.make_ring(first.shared);
    workers.first(memory_.workers())
        .run([this, workspace, prepared, &ring, chore = workers.chore](int worker, Tracer tracer) {
          multiply(worker, memory_.in(workspace, worker), {nullptr, &ring, 0, tracer, chore},
                   prepared);
        });
  }

  /// Prepares one of `parts` of the operands' copies.
  void prepare(int part, int parts, const TaskMemory& memory, Tracer tracer) const {
    for (const GemmJob& job : jobs_) {
      if (job.shares.size == 0 || job.recipe.prepared_elements() == 0) continue;
      tracer.enter(Phase::pack);
      // A large share is prepared in pieces, so that the call can be interrupted between them.
      const auto pieces =
          1 + static_cast<Index>(job.recipe.prepared_elements() / elements_per_piece);
      groups_(job.group, [&](const Call& call) {
        for (Index piece = 0; piece < pieces; ++piece) {
          if (piece > 0) check_interrupt();
          call.template prepare<Parts>(job.recipe, job.copies(memory), part * pieces + piece,
                                       parts * pieces);
        }
      });
    }
  }

  /// Does one worker's part, once any shared copies are ready. `context` needs no memory or group.
  void multiply(int worker, const TaskMemory& memory, block::detail::WorkerContext context,
                bool prepared) const {
    if (!prepared && jobs_.front().has_own_copies) prepare(0, 1, memory, context.tracer);
    context.scratch = memory.own;
    kernel::detail::run_jobs(jobs_, memory_, schedules_.data(), worker, memory,
                             [&](const GemmJob& job, kernel::detail::Items& items) {
                               context.group = job.group;
                               groups_(job.group, [&](const Call& call) {
                                 run_job(job.recipe, call, items, job.copies(memory), context);
                               });
                             });
  }

 private:
  void run_job(const kernel::detail::GemmRecipe& recipe, const Call& call,
               kernel::detail::Items& items, std::byte* shared,
               const block::detail::WorkerContext& worker_context) const {
    auto writer = call.writer(recipe.blocking.transposed);
    const auto finished = [&]([[maybe_unused]] const Place& place) {
      if constexpr (requires { pipeline_.on_finished; })
        pipeline_.on_finished(writer.in_output(place));
    };

    kernel::detail::GemmKernel kernel(recipe, call.out.layout(), items, worker_context.scratch);
    call.template with_multiplier<Parts>(
        recipe, shared, worker_context, [&](block::detail::Multiplier& multiplier) {
          block::detail::MainLoop<typename Parts::TargetList, decltype(writer)> loop(
              multiplier, recipe.work.products, writer, recipe.isa, recipe.blocking, recipe.scratch,
              worker_context);
          kernel.run(loop, finished);
        });
  }

  static constexpr double elements_per_piece = 1 << 22;

  std::span<const GemmJob> jobs_;
  const GemmMemory& memory_;
  GroupCalls<Call> groups_;
  Schedules schedules_;
  const typename Parts::Pipeline& pipeline_;
};

}  // namespace tilewright::detail
