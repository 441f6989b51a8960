#pragma once

#include <set>

#include "tilewright/aicore/device/launch.hpp"
#include "tilewright/aicore/device/tiling_choice.hpp"
#include "tilewright/aicore/launch/grouped_products.hpp"
#include "tilewright/device/options.hpp"
#include "tilewright/device/planner/planner.hpp"
#include "tilewright/runtime/buffer.hpp"

namespace tilewright::aicore::detail {

using kernel::detail::GemmRecipe;
using tilewright::detail::Schedules;

/// A policy and a schedule, as indices into the composition's lists, and their modelled time.
struct Candidate {
  int policy = 0;
  int schedule = 0;
  double microseconds = 0;
};

/// The products of one launch on a chip, with the caller's options. It plans by running the model
/// without arithmetic.
class Request {
 public:
  /// There must be at least one product. The schedules are borrowed.
  Request(const Chip& chip, const GemmOptions& options, std::vector<Policy> policies,
          Schedules schedules, std::vector<Product> products)
      : options_(options.on_chip != nullptr ? *options.on_chip : Options{}),
        chip_(options_.chip.value_or(chip)),
        choice_(options.choice),
        batch_invariant_(options.context.resolved_batch_invariant()),
        policies_(std::move(policies)),
        schedules_(schedules),
        products_(std::move(products)) {}

  /// Times the candidates that the Choice leaves open, and returns them fastest first. It varies
  /// the policy and the schedule of the best candidate in turn, until the best stops changing. A
  /// candidate that does not fit is left out, but a race or a hang in any candidate is an error.
  Result<std::vector<Candidate>> rank_candidates() const {
    const Result<Candidate> fixed = fixed_parts();
    TILEWRIGHT_TRY(fixed.status());
    std::vector<Candidate> found;
    std::set<std::pair<int, int>> tried;
    Status refusal;
    const auto time = [&](int policy, int schedule) {
      if (!tried.emplace(policy, schedule).second) return Status();
      bool unfit = false;
      const Result<Report> report = estimate({policy, schedule}, unfit);
      if (report.ok()) {
        found.push_back({policy, schedule, report->microseconds});
        std::ranges::stable_sort(found, {}, &Candidate::microseconds);
      } else if (!unfit) {
        return Status(report.status().code(), report.status().message(), "\nwith pipeline ",
                      nth(policies_, policy).name(), " and schedule ",
                      nth(schedules_, schedule).name());
      } else if (refusal.ok()) {
        refusal = report.status();
      }
      return Status();
    };
    const auto best = [&] {
      return found.empty() ? Candidate{std::max(fixed->policy, 0), std::max(fixed->schedule, 0)}
                           : found.front();
    };
    for (std::size_t before = 1; before != tried.size();) {
      before = tried.size();
      for (int policy = 0, schedule = best().schedule; policy < std::ssize(policies_); ++policy) {
        if (fixed->policy < 0 || fixed->policy == policy) TILEWRIGHT_TRY(time(policy, schedule));
      }
      for (int schedule = 0, policy = best().policy;
           fixed->schedule < 0 && schedule < std::ssize(schedules_); ++schedule)
        TILEWRIGHT_TRY(time(policy, schedule));
    }
    if (found.empty()) return refusal;
    return found;
  }

  /// Fills in a job for each product, and returns the number of cores. A sole candidate is run on
  /// the model first only if `must_verify` is true.
  Result<int> plan(std::span<GemmJob> jobs, bool must_verify) const {
    const Result<Candidate> fixed = fixed_parts();
    TILEWRIGHT_TRY(fixed.status());
    if (!must_verify && fixed->policy >= 0 && fixed->schedule >= 0) return plan(jobs, *fixed);
    const Result<std::vector<Candidate>> ranked = rank_candidates();
    TILEWRIGHT_TRY(ranked.status());
    return plan(jobs, ranked->front());
  }

  /// Fills in the jobs for one given candidate.
  Result<int> plan(std::span<GemmJob> jobs, const Candidate& candidate) const {
    const Policy& policy = nth(policies_, candidate.policy);
    const AnySchedule& schedule = nth(schedules_, candidate.schedule);
    TILEWRIGHT_TRY(chip_.check());
    const Result<Tiling> tiling =
        tiling_choice().tiling_for(policy, schedule, choice_.block, choice_.stages);
    TILEWRIGHT_TRY(tiling.status());
    const Index cores = choice_.workers.value_or(chip_.usual_cores);
    TILEWRIGHT_TRY(check_cores(chip_, cores));

    const block::Blocking blocking{.block = tiling->l1,
                                   .stages = tiling->buffering.l1_stages,
                                   .shuffle_k = tiling->buffering.shuffle_k};
    for (Index group = 0; GemmJob & job : jobs) {
      block::Workload work = nth(products_, group).work;
      work.batch_invariant = batch_invariant_;
      // The default bands lie across the longer side, as is usual on these chips.
      const RuntimeSwizzle usual{3, work.shape.m > work.shape.n ? Bands::rows : Bands::columns};
      const RuntimeSwizzle swizzle = choice_.swizzle.value_or(schedule.swizzle().value_or(usual));
      TILEWRIGHT_TRY(swizzle.check());
      const schedule::Grid grid = kernel::detail::grid_of(work, blocking.block, cores, swizzle);
      std::construct_at(&job, GemmJob{{Isa::portable,
                                       work,
                                       policy.name(),
                                       blocking,
                                       {},
                                       schedule.name(),
                                       candidate.schedule,
                                       grid,
                                       schedule.outline(grid),
                                       chip_.name},
                                      group++});
    }
    return static_cast<int>(cores);
  }

  Result<Tiling> tiling_of(const GemmRecipe& recipe) const {
    const Result<int> policy = find_policy(recipe.pipeline);
    TILEWRIGHT_TRY(policy.status());
    return tiling_choice().tiling_for(nth(policies_, *policy),
                                      nth(schedules_, recipe.schedule_number),
                                      recipe.blocking.block, recipe.blocking.stages);
  }

  const Chip& chip() const { return chip_; }

  /// Runs planned jobs with the caller's options. If `workspace` is null, it allocates one.
  Result<Report> run(std::span<const GemmJob> jobs, const GemmMemory& memory,
                     std::byte* workspace) const {
    bool unfit = false;
    return run(jobs, memory, workspace, options_.arithmetic, options_.edit, unfit);
  }

 private:
  /// Plans and times one candidate. `unfit` is set if it cannot be planned, or does not fit.
  Result<Report> estimate(const Candidate& candidate, bool& unfit) const {
    std::vector<GemmJob> jobs(products_.size());
    const Result<int> cores = plan(jobs, candidate);
    unfit = !cores.ok();
    TILEWRIGHT_TRY(cores.status());
    return run(jobs, GemmMemory(jobs, *cores), nullptr, Arithmetic::skipped, {}, unfit);
  }

  Result<int> find_policy(std::string_view name) const {
    return tilewright::detail::find_named<Policy>(policies_, name, "pipeline");
  }

  /// Returns the policy and the schedule that are already decided, with -1 for one that is left
  /// open.
  Result<Candidate> fixed_parts() const {
    const Result<int> policy = find_policy(choice_.pipeline);
    TILEWRIGHT_TRY(policy.status());
    const Result<int> schedule =
        tilewright::detail::find_named(schedules_, choice_.schedule, "schedule");
    TILEWRIGHT_TRY(schedule.status());
    return Candidate{policies_.size() == 1 ? 0 : *policy, schedules_.size() == 1 ? 0 : *schedule};
  }

  TilingChoice tiling_choice() const { return {chip_, options_, products_, batch_invariant_}; }

  /// Records and runs the jobs. `unfit` is set if the tiles or the instructions do not fit.
  Result<Report> run(std::span<const GemmJob> jobs, const GemmMemory& memory, std::byte* workspace,
                     Arithmetic arithmetic, const std::function<void(Program&)>& edit,
                     bool& unfit) const {
    const GemmRecipe& recipe = jobs.front().recipe;
    const Result<Tiling> tiling = tiling_of(recipe);
    TILEWRIGHT_TRY(tiling.status());
    if (products_.front().fused) {
      if (options_.transcript != nullptr)
        return invalid_value(
            "a product with quantised weights, a prologue or a second product cannot be emitted");
      Options own = options_;
      std::tie(own.arithmetic, own.edit, own.l1_tile) = std::tie(arithmetic, edit, tiling->l1);
      Result<Report> report = run_fused(recipe, tiling->buffering, own);
      unfit = !report.ok();
      return report;
    }
    const Result<Buffer> own =
        Buffer::allocate(workspace == nullptr ? memory.bytes() : 0, "the workspace");
    TILEWRIGHT_TRY(own.status());

    Program program(chip_, recipe.grid.workers, arithmetic);
    if (options_.transcript != nullptr) program.transcribe(*options_.transcript);
    Launch launch(program, options_, *tiling,
                  nth(policies_, *find_policy(recipe.pipeline)).own_loop);
    launch.record(jobs, products_, nth(schedules_, recipe.schedule_number), memory,
                  workspace != nullptr ? workspace : own->data());
    if (edit) edit(program);
    unfit = !program.fits();
    Result<Report> report = program.run();
    if (report.ok())
      report->extrapolate((report->microseconds - report->start_microseconds) *
                          (launch.scale() - 1));
    return report;
  }

  /// Runs the one product as a tile program. Of a policy, that follows only whether anything
  /// overlaps, whether blocks do, and ShuffleK.
  Result<Report> run_fused(const GemmRecipe& recipe, const Buffering& buffering,
                           Options options) const {
    if (buffering.l1_stages == 1) options.preload_stages = 0;
    options.shuffle_k = buffering.shuffle_k;
    options.across_blocks = buffering.across_blocks;
    return tilewright::detail::catching_refusal([&] {
      Kernel kernel(chip_, recipe.grid.workers, options);
      products_.front().fused->add_to(kernel, recipe.grid.swizzle,
                                      &nth(schedules_, recipe.schedule_number));
      return kernel.run();
    });
  }

  Options options_;
  Chip chip_;
  Choice choice_;
  bool batch_invariant_;
  std::vector<Policy> policies_;
  Schedules schedules_;
  std::vector<Product> products_;
};

}  // namespace tilewright::aicore::detail
