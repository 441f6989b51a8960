#pragma once

#include "tilewright/device/aicore/launch.hpp"
#include "tilewright/device/options.hpp"
#include "tilewright/device/planner/planner.hpp"
#include "tilewright/runtime/buffer.hpp"

namespace tilewright::aicore::detail {

using kernel::detail::GemmRecipe;
using tilewright::detail::Schedules;

/// A policy and a schedule, by their places in the composition's lists.
struct Candidate {
  int policy = 0;
  int schedule = 0;
  double microseconds = 0;
};

/// The products of one launch on a chip, and all that the caller has said of them. It plans by
/// running the model without its arithmetic.
class Request {
 public:
  /// There is at least one product. The schedules are borrowed.
  Request(const Chip& chip, const GemmOptions& options, std::vector<Policy> policies,
          Schedules schedules, std::vector<Product> products)
      : options_(options.on_chip != nullptr ? *options.on_chip : Options{}),
        chip_(options_.chip.value_or(chip)),
        choice_(options.choice),
        batch_invariant_(options.context.resolved_batch_invariant()),
        policies_(std::move(policies)),
        schedules_(schedules),
        products_(std::move(products)) {}

  /// Those that the Choice leaves open and that can run, fastest first: the policies under one
  /// schedule, and then the schedules under the best of them. Fails if there is none.
  Result<std::vector<Candidate>> weigh() const {
    const Result<Candidate> named = forced();
    TILEWRIGHT_TRY(named.status());
    std::vector<Candidate> found;
    Status failure;
    const auto time = [&](int policy, int schedule) {
      const Result<Report> report = estimate({policy, schedule});
      if (!report.ok() && failure.ok()) failure = report.status();
      if (report.ok()) found.push_back({policy, schedule, report->microseconds});
      std::ranges::stable_sort(found, {}, &Candidate::microseconds);
    };
    const int first = std::max(named->schedule, 0);
    for (int policy = 0; policy < std::ssize(policies_); ++policy) {
      if (named->policy < 0 || named->policy == policy) time(policy, first);
    }
    const int best = found.empty() ? std::max(named->policy, 0) : found.front().policy;
    for (int schedule = 1; named->schedule < 0 && schedule < std::ssize(schedules_); ++schedule)
      time(best, schedule);
    if (found.empty()) return failure;
    return found;
  }

  /// Fills in a job for each product, and returns the number of cores. Unless it must be `proved`
  /// that the plan can run, a lone candidate is not tried first.
  Result<int> plan(std::span<Job> jobs, bool proved) const {
    const Result<Candidate> named = forced();
    TILEWRIGHT_TRY(named.status());
    if (!proved && named->policy >= 0 && named->schedule >= 0) return plan(jobs, *named);
    const Result<std::vector<Candidate>> weighed = weigh();
    TILEWRIGHT_TRY(weighed.status());
    return plan(jobs, weighed->front());
  }

  Result<int> plan(std::span<Job> jobs, const Candidate& candidate) const {
    const Policy& policy = nth(policies_, candidate.policy);
    const schedule::detail::AnySchedule& schedule = nth(schedules_, candidate.schedule);
    const Result<Tiling> tiling = tiling_for(policy, schedule, choice_.block, choice_.stages);
    TILEWRIGHT_TRY(tiling.status());
    const Index cores = choice_.workers.value_or(chip_.usual_cores);
    TILEWRIGHT_TRY(Program::check_cores(chip_, cores));

    const block::Blocking blocking{.block = tiling->l1,
                                   .stages = tiling->buffering.l1_stages,
                                   .shuffle_k = tiling->buffering.shuffle_k};
    for (Index group = 0; Job & job : jobs) {
      block::Workload work = nth(products_, group).work;
      work.batch_invariant = batch_invariant_;
      // Bands lie across the longer side, as is usual on these chips.
      const RuntimeSwizzle usual{3, work.shape.m > work.shape.n ? Bands::rows : Bands::columns};
      const RuntimeSwizzle swizzle = choice_.swizzle.value_or(schedule.swizzle().value_or(usual));
      TILEWRIGHT_TRY(swizzle.check());
      const schedule::Grid grid = kernel::detail::grid_of(work, blocking.block, cores, swizzle);
      std::construct_at(&job, Job{{Isa::portable,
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
    return tiling_for(nth(policies_, *policy), nth(schedules_, recipe.schedule_number),
                      recipe.blocking.block, recipe.blocking.stages);
  }

  const Chip& chip() const { return chip_; }

  /// Runs planned jobs as the options say. Without a `workspace`, it makes its own.
  Result<Report> run(std::span<const Job> jobs, const LaunchMemory& memory,
                     std::byte* workspace) const {
    return run(jobs, memory, workspace, options_.arithmetic, options_.edit);
  }

  Result<Report> estimate(const Candidate& candidate) const {
    std::vector<Job> jobs(products_.size());
    const Result<int> cores = plan(jobs, candidate);
    TILEWRIGHT_TRY(cores.status());
    const LaunchMemory memory(jobs, *cores);
    return run(jobs, memory, nullptr, Arithmetic::skipped, {});
  }

 private:
  Result<int> find_policy(std::string_view name) const {
    return tilewright::detail::find_named<Policy>(policies_, name, "pipeline");
  }

  /// -1 stands for a part that is left open.
  Result<Candidate> forced() const {
    const Result<int> policy = find_policy(choice_.pipeline);
    TILEWRIGHT_TRY(policy.status());
    const Result<int> schedule =
        tilewright::detail::find_named(schedules_, choice_.schedule, "schedule");
    TILEWRIGHT_TRY(schedule.status());
    return Candidate{policies_.size() == 1 ? 0 : *policy, schedules_.size() == 1 ? 0 : *schedule};
  }

  Buffering buffering_for(const Policy& policy, const schedule::detail::AnySchedule& schedule,
                          std::optional<Index> stages) const {
    Buffering buffering = policy.buffering();
    if (stages && *stages != buffering.l1_stages) {
      buffering.l1_stages = *stages;
      buffering.ahead = *stages - 1;
    }
    buffering.l0a_stages = options_.l0a_stages.value_or(buffering.l0a_stages);
    buffering.l0b_stages = options_.l0b_stages.value_or(buffering.l0b_stages);
    buffering.l0c_stages = options_.l0c_stages.value_or(buffering.l0c_stages);
    buffering.ahead = options_.preload_stages.value_or(buffering.ahead);
    buffering.unit_flag = options_.unit_flag.value_or(buffering.unit_flag);
    buffering.shuffle_k = options_.shuffle_k.value_or(buffering.shuffle_k);
    buffering.padding = options_.padding.value_or(buffering.padding);
    if (schedule.keeps_a()) buffering.resident_a = buffering.across_blocks = true;
    return buffering;
  }

  Result<Tiling> tiling_for(const Policy& policy, const schedule::detail::AnySchedule& schedule,
                            std::optional<GemmShape> given, std::optional<Index> stages) const {
    for (const Product& product : products_) {
      if (product.work.products > 1 || product.work.prologue)
        return invalid_value(
            "a chip's kernel has one product and no prologue; run them one by one");
    }
    const DType dtype = products_.front().a.dtype();
    const Buffering buffering = buffering_for(policy, schedule, stages);
    TILEWRIGHT_TRY(check_buffering(buffering));
    if (options_.hf32 && dtype != DType::f32)
      return invalid_value("hf32 is on, and the operands are ", name_of(dtype),
                           "; they must be f32");
    if (batch_invariant_ && (schedule.splits_k() || schedule.keeps_a() || buffering.shuffle_k)) {
      return invalid_value(buffering.shuffle_k ? "ShuffleK" : schedule.name(),
                           " changes the order of a sum, which batch-invariant mode forbids");
    }

    Index depth = 0;  // Of an A that is resident for all its steps.
    for (const Product& product : products_) {
      if (buffering.resident_a && !schedule.keeps_a())
        depth = std::max({depth, product.a.columns(), Index{1}});
    }
    const GemmShape l1 = given.value_or(usual_l1_tile(chip_, dtype, buffering, depth));
    TILEWRIGHT_TRY(check_tile("the L1 tile", l1, dtype));
    const GemmShape l0 = options_.l0_tile.value_or(usual_l0_tile(chip_, dtype, buffering, l1));
    TILEWRIGHT_TRY(check_tile("the L0 tile", l0, dtype));
    if (l0.m > l1.m || l0.n > l1.n || l0.k > l1.k)
      return invalid_value("the L0 tile is ", shape_text(l0), "; it must fit in the L1 tile, ",
                           shape_text(l1));
    TILEWRIGHT_TRY(check_size(l0));
    return Tiling{dtype, buffering, l1, l0, depth > 0 ? depth : l1.k, options_.hf32};
  }

  /// Refuses at once what the recorder would only after a long time.
  Status check_size(GemmShape l0) const {
    constexpr double least_instructions_a_multiply = 6;
    double multiplies = 0;
    for (const Product& product : products_) {
      const auto [m, n, k] = product.work.shape;
      multiplies += real(product.work.batches) * real(ceil_div(m, l0.m)) * real(ceil_div(n, l0.n)) *
                    real(std::max<Index>(ceil_div(k, l0.k), 1));
    }
    if (multiplies * least_instructions_a_multiply <= real(most_instructions)) return {};
    return too_many_instructions();
  }

  Result<Report> run(std::span<const Job> jobs, const LaunchMemory& memory, std::byte* workspace,
                     Arithmetic arithmetic, const std::function<void(Program&)>& edit) const {
    const GemmRecipe& recipe = jobs.front().recipe;
    const Result<Tiling> tiling = tiling_of(recipe);
    TILEWRIGHT_TRY(tiling.status());
    const Result<Buffer> own =
        Buffer::allocate(workspace == nullptr ? memory.bytes() : 0, "the workspace");
    TILEWRIGHT_TRY(own.status());

    Program program(chip_, recipe.grid.workers, arithmetic);
    Launch launch(program, options_, *tiling,
                  nth(policies_, *find_policy(recipe.pipeline)).own_loop());
    launch.record(jobs, products_, nth(schedules_, recipe.schedule_number), memory,
                  workspace != nullptr ? workspace : own->data());
    if (edit) edit(program);
    return program.run();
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
