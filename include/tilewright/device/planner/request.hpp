#pragma once

#include "tilewright/device/planner/plan_cache.hpp"

namespace tilewright::detail {

/// The planner's whole input. The planner decides for a bin of shapes, and `recipe` fits that to
/// the exact shape, so a changing number of rows costs neither planning nor padded arithmetic.
struct PlanRequest {
  block::Workload work;
  block::Machine machine;
  int most_workers;
  Forced forced;
  const Tuning* tuning;
  Pipelines pipelines;
  Schedules schedules;

  /// Whether K is a count of tokens too, and so is binned. Then there must be no tuning.
  bool depth_varies = false;

  /// Returns the largest workload in this one's bin. With a forced block, the shape is not binned.
  block::Workload binned() const {
    block::Workload largest = work;
    largest.a.matrices = largest.b.matrices = 1;
    if (forced.block) return largest;
    largest.shape.m = bin_of(work.shape.m);
    // If the operands change places, a few rows past whole wide register tiles become dot products,
    // and spare a pass. They then cost much less than the rest of their bin, and so have their own.
    const block::detail::TailColumns tail(work, machine);
    const Index whole_tiles = round_down(work.shape.m - 1, machine.tile_width);
    if (machine.has_wide_tile() && whole_tiles > 0 && work.shape.m <= whole_tiles + tail.most())
      largest.shape.m = std::min(largest.shape.m, whole_tiles + tail.most());
    if (depth_varies) largest.shape.k = bin_of(work.shape.k);
    largest.batches = bin_of(work.batches);
    return largest;
  }

  /// Returns the tuned row that applies, or null. Any choice of the caller's overrides the tuning.
  const Tuning::Row* tuned() const {
    if (tuning == nullptr || forced != Forced{} || most_workers != machine.threads) return nullptr;
    const Tuning::Row* row = tuning->find(work, machine);
    return row != nullptr && Forced::of(row->choice, pipelines, schedules).ok() ? row : nullptr;
  }

  Status for_each_candidate(Planner::Visitor visit) const {
    block::Workload planned = binned();
    const Tuning::Row* const row = tuned();
    if (row == nullptr) {
      return Planner(planned, machine, most_workers, forced, pipelines, schedules)
          .for_each_candidate(visit);
    }
    planned.shape.m = row->kind.shape.m;
    const Forced chosen = *Forced::of(row->choice, pipelines, schedules);
    const auto workers = static_cast<int>(chosen.workers.value_or(most_workers));
    const Status status =
        Planner(planned, machine, workers, chosen, pipelines, schedules).for_each_candidate(visit);
    return status.ok() ? status : invalid_value(row->source, ": ", status.message());
  }

  /// Returns the cheapest candidate. A later one must gain 1%, so the simpler wins a near tie.
  Result<Candidate> decide() const {
    std::optional<Candidate> best;
    TILEWRIGHT_TRY(for_each_candidate([&](const Candidate& candidate) {
      if (!best || candidate.cycles < 0.99 * best->cycles) best = candidate;
    }));
    return *best;
  }

  /// Decides, or looks the decision up in `cache`, which may be null, and fits it to this shape.
  Result<kernel::detail::GemmRecipe> recipe(PlanCache* cache) const {
    const Result<Candidate> decided =
        cache == nullptr ? decide()
                         : cache->get({binned(), machine.isa, machine.threads, most_workers, forced,
                                       tuning != nullptr ? tuning->id() : 0},
                                      [&] { return decide(); });
    TILEWRIGHT_TRY(decided.status());
    return fit(*decided);
  }

  /// Fits a candidate to the exact shape. It keeps the number of blocks, and evens out their rows.
  Result<kernel::detail::GemmRecipe> fit(const Candidate& candidate) const {
    block::Blocking blocking = candidate.blocking;
    Index& rows = blocking.transposed ? blocking.block.n : blocking.block.m;
    const Index m = std::max<Index>(work.shape.m, 1);
    if (work.shape.m != candidate.shape.m) {
      const Index granule = blocking.transposed ? tile::panel_width : machine.row_granule();
      const Index shared = round_up(ceil_div(m, ceil_div(candidate.shape.m, rows)), granule);
      rows = m < candidate.shape.m ? std::min(rows, shared) : shared;
    }
    rows = std::min(rows, m);
    if (work.shape.k != candidate.shape.k) blocking.block.k = even_depth(work, blocking.block.k);

    const auto& schedule = schedules.data()[candidate.schedule];
    const schedule::Grid grid = kernel::detail::grid_of(work, blocking.output_block(),
                                                        candidate.workers, candidate.swizzle);
    const schedule::Outline outline = schedule.outline(grid);
    if (work.batch_invariant && outline.shared_slots > 0) {
      return refuse_to_split(schedule.name());
    }
    return kernel::detail::GemmRecipe{
        machine.isa,
        work,
        pipelines.data()[candidate.pipeline].name(),
        blocking,
        {block::detail::loop_workload(blocking, work), blocking, machine},
        schedule.name(),
        candidate.schedule,
        grid,
        outline};
  }
};

}  // namespace tilewright::detail
