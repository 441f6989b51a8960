#pragma once

#include "tilewright/block/pipeline.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/device/planner/cost_model.hpp"
#include "tilewright/device/tuning.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::detail {

using Pipelines = std::span<const pipeline::detail::AnyPipeline>;
using Schedules = std::span<const schedule::detail::AnySchedule>;

inline Status check_workers(Index workers) {
  if (workers >= 1 && workers <= max_threads) return {};
  return invalid_value("workers is ", workers, "; it must be from 1 to ", max_threads);
}

/// A Choice that has been checked, with its names as positions in the composition's lists.
struct Forced {
  int pipeline = -1;
  int schedule = -1;
  std::optional<GemmShape> block{};
  std::optional<RuntimeSwizzle> swizzle{};
  std::optional<Index> workers{};
  std::optional<Index> stages{};

  static Result<Forced> of(const Choice& choice, Pipelines pipelines, Schedules schedules) {
    const Result<int> pipeline = find_named(pipelines, choice.pipeline, "pipeline");
    TILEWRIGHT_TRY(pipeline.status());
    const Result<int> schedule = find_named(schedules, choice.schedule, "schedule");
    TILEWRIGHT_TRY(schedule.status());
    if (const auto& block = choice.block; block && std::min({block->m, block->n, block->k}) < 1) {
      return invalid_value("the block is ", block->m, "x", block->n, "x", block->k,
                           "; its sizes must be positive");
    }
    if (choice.swizzle) TILEWRIGHT_TRY(choice.swizzle->check());
    if (choice.workers) TILEWRIGHT_TRY(check_workers(*choice.workers));
    if (choice.stages) TILEWRIGHT_TRY(block::detail::check_stages(*choice.stages));
    return Forced{*pipeline,      *schedule,      choice.block,
                  choice.swizzle, choice.workers, choice.stages};
  }

  friend bool operator==(const Forced&, const Forced&) = default;
};

inline Status refuse_to_split(std::string_view schedule) {
  return invalid_value("schedule '", schedule,
                       "' splits K between workers, which batch-invariant mode forbids");
}

/// One way to run a workload.
struct Candidate {
  int pipeline = 0;
  int schedule = 0;
  block::Blocking blocking;
  int workers = 1;
  RuntimeSwizzle swizzle;
  GemmShape shape;  ///< The shape that its block was chosen for.
  double cycles = 0;
};

/// Lists the ways to run one workload that the caller's choices leave open, with their costs.
class Planner {
 public:
  using Visitor = FunctionRef<void(const Candidate&)>;

  /// Everything is borrowed.
  Planner(const block::Workload& work, const block::Machine& machine, int most_workers,
          const Forced& forced, Pipelines pipelines, Schedules schedules)
      : work_(work),
        machine_(machine),
        most_workers_(most_workers),
        forced_(forced),
        pipelines_(pipelines),
        schedules_(schedules) {}

  /// Visits each candidate. If there is none, it returns the reason why the last was refused.
  Status for_each_candidate(Visitor visit) const {
    if (forced_.pipeline >= 0) return try_pipeline(forced_.pipeline, visit);
    std::optional<Status> outcome;
    for (int number = 0; number < std::ssize(pipelines_); ++number) {
      if (!pipeline(number).suits(work_, machine_)) continue;
      Status status = try_pipeline(number, visit);
      // A product that is too small to divide is not worth trying more pipelines for.
      if (status.ok() && pipeline(number).blocking(work_, machine_).undivided) return {};
      if (!outcome || !outcome->ok()) outcome = std::move(status);
    }
    return outcome ? *outcome : try_pipeline(0, visit);
  }

 private:
  const pipeline::detail::AnyPipeline& pipeline(int number) const {
    return pipelines_.data()[number];
  }
  const schedule::detail::AnySchedule& schedule(int number) const {
    return schedules_.data()[number];
  }

  Status try_pipeline(int number, Visitor visit) const {
    const std::string_view name = pipeline(number).name();
    Candidate candidate{.pipeline = number,
                        .blocking = pipeline(number).blocking(work_, machine_),
                        .swizzle = {},
                        .shape = work_.shape};
    block::Blocking& blocking = candidate.blocking;
    if (forced_.stages) {
      if (!blocking.stages) {
        return invalid_value("stages is given, but pipeline '", name, "' has no ring of panels");
      }
      blocking.stages = forced_.stages;
    }
    if (work_.batch_invariant) keep_one_order_of_sums(blocking);
    if (forced_.block) {
      const auto cut = [](Index size, Index extent) {
        return std::min(size, std::max<Index>(extent, 1));
      };
      GemmShape block{cut(forced_.block->m, work_.shape.m), cut(forced_.block->n, work_.shape.n),
                      cut(forced_.block->k, work_.shape.k)};
      if (needs_whole_superblocks(work_)) block.k = round_up(block.k, formats::superblock_depth);
      blocking.block = blocking.transposed ? block.transposed() : block;
      TILEWRIGHT_TRY(check_fit(name, blocking));
    }
    // A policy's own block is only an upper limit, so check the rounded one from `partition`.
    block::Blocking checked = blocking;
    if (!forced_.block && std::min({blocking.block.m, blocking.block.n, blocking.block.k}) > 0) {
      checked.block =
          partition(block::detail::loop_workload(blocking, work_), machine_, blocking, 1);
    }
    TILEWRIGHT_TRY(block::detail::check_blocking(name, checked, work_, machine_));

    const bool whole_team = forced_.workers || forced_.block;
    const bool alone = blocking.undivided && work_.batches <= 1;
    candidate.workers = whole_team ? most_workers_
                        : alone    ? 1
                                   : useful_workers(least_cycles(work_, machine_), most_workers_);
    return try_schedules(candidate, visit);
  }

  /// For batch-invariant mode, packs B wherever reading it in place would change the bits: dot
  /// products sum in another order, and an unpacked B goes through another atom.
  void keep_one_order_of_sums(block::Blocking& blocking) const {
    const block::Storage storage = block::detail::loop_workload(blocking, work_).b.storage;
    if (blocking.staging == block::Staging::in_place && storage != block::Storage::panels &&
        (storage == block::Storage::columns || machine_.operand != DType::f32)) {
      blocking.staging = block::Staging::one_buffer;
    }
  }

  /// Refuses a block whose panels do not fit in the caches, as packing them would be wasted.
  Status check_fit(std::string_view name, const block::Blocking& blocking) const {
    const bool shared = blocking.staging == block::Staging::shared_ring;
    const Index workers = shared ? most_workers_ : 1;
    const Index cache = workers * machine_.caches.l2 + machine_.caches.l3;
    const double needed =
        real(workers * block::detail::panel_count(blocking) * element_bytes(machine_.operand)) *
        real(blocking.block.n) * real(blocking.block.k);
    const auto bytes = static_cast<Index>(std::min(needed, 0x1p62));
    if (bytes <= cache) return {};
    const auto [m, n, k] = blocking.output_block();
    return invalid_value("the block is ", m, "x", n, "x", k, ", for which pipeline '", name,
                         "' needs ", bytes, " bytes of panels; they must fit in the caches, ",
                         cache, " bytes");
  }

  Status try_schedules(Candidate candidate, Visitor visit) const {
    Status status;
    bool any = false;
    for (int number = 0; number < std::ssize(schedules_); ++number) {
      const bool left_out = number > 0 && schedule(number).on_request();
      if (forced_.schedule >= 0 ? number != forced_.schedule : left_out) continue;
      if (work_.batch_invariant && schedule(number).splits_k()) {
        status = refuse_to_split(schedule(number).name());
        continue;
      }
      if (schedule(number).swizzle()) TILEWRIGHT_TRY(schedule(number).swizzle()->check());
      candidate.schedule = number;
      try_blocks(candidate, visit);
      any = true;
      if (candidate.workers == 1) break;  // There is nothing to balance.
    }
    return any ? Status() : status;
  }

  void try_blocks(const Candidate& largest, Visitor visit) const {
    if (forced_.block) return visit(priced(largest));
    const block::Workload work = block::detail::loop_workload(largest.blocking, work_);
    const Index workers = largest.blocking.undivided ? 1 : largest.workers;
    const bool splits = schedule(largest.schedule).splits_k() && largest.workers > 1;
    GemmShape tried;
    const auto cut_for = [&](Index team) {
      const GemmShape block = partition(work, machine_, largest.blocking, team);
      if (std::exchange(tried, block) != block) try_depths(largest, block, splits ? 8 : 1, visit);
    };

    // Smaller blocks even out the workers' pace. If K is split, larger blocks may do as well.
    cut_for(workers);
    for (Index team = workers; splits && team > 1;) cut_for(team = ceil_div(team, 4));
    for (Index finer = 2; !splits && workers > 1 && finer <= 4; finer *= 2)
      cut_for(finer * workers);
  }

  /// Tries the block with shallower K steps too, as those can be shared out more evenly.
  void try_depths(Candidate candidate, GemmShape block, Index most_cuts, Visitor visit) const {
    constexpr Index shallowest = 64;
    candidate.blocking.block = block;
    visit(priced(candidate));
    for (Index cuts = 2; cuts <= most_cuts && block.k >= cuts * shallowest; cuts *= 2) {
      candidate.blocking.block.k =
          round_up(ceil_div(block.k, cuts), depth_granule(work_, block.k / cuts));
      visit(priced(candidate));
    }
  }

  Candidate priced(Candidate candidate) const {
    block::Blocking& blocking = candidate.blocking;
    const Index b_bytes = blocking.block.n * blocking.block.k *
                          element_bytes(block::detail::loop_workload(blocking, work_).b.dtype);
    blocking.prefetch = blocking.prefetch && b_bytes < machine_.caches.l2_share();

    const auto& chosen = schedule(candidate.schedule);
    schedule::Grid grid =
        kernel::detail::grid_of(work_, blocking.output_block(), candidate.workers, {});
    // A launch's workers are spread over the NUMA nodes, so idle ones would crowd the blocks onto
    // the first nodes, away from the weights.
    if (!forced_.workers && !forced_.block && !chosen.splits_k()) {
      grid.workers = std::clamp<Index>(grid.blocks(), 1, grid.workers);
      candidate.workers = static_cast<int>(grid.workers);
    }
    grid.swizzle = candidate.swizzle =
        forced_.swizzle.value_or(chosen.swizzle().value_or(best_swizzle(work_, blocking, grid)));
    candidate.cycles = CostModel(work_, machine_, blocking).cycles(chosen, grid);
    return candidate;
  }

  const block::Workload& work_;
  const block::Machine& machine_;
  int most_workers_;
  const Forced& forced_;
  Pipelines pipelines_;
  Schedules schedules_;
};

}  // namespace tilewright::detail
