#pragma once

#include "tilewright/device/launch_chooser.hpp"

namespace tilewright::detail {

/// Checks that a body, which did `tally` for the item at `position` of a share, supports the way in
/// which the schedule has cut that item's block.
inline Status check_cut(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid,
                        bool is_in_order, const schedule::WorkItem& item, Index position,
                        const kernel::detail::Tally& tally) {
  const auto refuse = [&](std::string_view why) {
    return invalid_value("schedule '", schedule.name(), "' ", why);
  };
  if (is_in_order && tally.combines)
    return invalid_value("an InOrder's body must not call combine");
  if (is_in_order)
    return position == 0 ? Status() : refuse("has shares of several items; InOrder needs one each");
  if (item.slots.size > 0 && !tally.combines)
    return refuse("splits the depth between workers, so the body must call combine");
  if (item.k_steps.size < grid.k_steps && !schedule.is_ragged() && tally.states == 0)
    return refuse("cuts the depth, so the body must keep its results in a state");
  return {};
}

/// Checks and plans one tile program. It is compiled once for all the bodies of a composition.
template <class Parts>
class Launcher : LaunchChooser<Parts> {
  static_assert(is_targets<typename Parts::TargetList>,
                "To run on a chip, include tilewright/aicore.hpp.");
  using Base = LaunchChooser<Parts>;
  using Base::body_, Base::call, Base::isa_, Base::job_, Base::kind_, Base::options_, Base::plan_,
      Base::schedule_;
  using Access = kernel::detail::WorkerAccess;
  using Pass = kernel::detail::Pass;

 public:
  using Body = typename Base::Body;

  /// Everything is borrowed. `commit` is an InOrder's second body.
  Launcher(Schedules schedules, const Tiling& tiling, const LaunchOptions& options, Body body,
           std::optional<Body> commit)
      : Base(schedules, tiling, options, body), commit_(commit) {}

  /// Plans the program. If it `is_to_run`, any inspector is told of it.
  Result<PlannedLaunch<Parts>> plan(bool is_to_run) {
    return catching_refusal([&]() -> Result<PlannedLaunch<Parts>> {
      TILEWRIGHT_TRY(this->choose());
      PlannedLaunch<Parts> planned(kind_, plan_, isa_, *schedule_, job_,
                                   this->products_for(plan_.shares_products ? plan_.workers : 1));
      TILEWRIGHT_TRY(plan_items(planned));
      if (is_to_run && inspector != nullptr) TILEWRIGHT_TRY(this->report(*inspector));
      return planned;
    });
  }

  /// Plans, and goes on to run if `runs`.
  Result<LaunchPlan> process(bool runs) {
    const Result<PlannedLaunch<Parts>> planned = plan(runs);
    TILEWRIGHT_TRY(planned.status());
    if (!runs || is_only_inspected()) return plan_;
    const auto facts = [&] {
      CallFacts told = planned->facts();
      if (options_.annotate) (*options_.annotate)(told);
      return told;
    };
    TILEWRIGHT_TRY(catching_refusal([&] {
      return with_workers(options_.context, plan_.workers, plan_.workspace_bytes, nullptr, facts,
                          [&](const Workers& workers, std::byte* workspace) {
                            planned->run_on(workers, workspace, body_, commit_);
                          });
    }));
    return plan_;
  }

 private:
  /// Calls the body for its items without touching memory, so that any error is found before a
  /// write, and lays out the workspace for what it needs.
  Status plan_items(PlannedLaunch<Parts>& planned) {
    const std::span<const Index> samples = options_.samples;
    Worker<Parts> worker(samples.empty() ? Pass::plan : Pass::size, isa_, planned.products_);
    for (Index i = 0; i < (samples.empty() ? job_.outline.shares : std::ssize(samples)); ++i) {
      const Index share = samples.empty() ? i : nth(samples, i);
      TILEWRIGHT_TRY(check_within("sampled shares", {share, 1}, job_.outline.shares));
      for (Index position = 0; const auto item = schedule_->item(job_.grid, share, position);
           ++position) {
        TILEWRIGHT_TRY(check_cut(*schedule_, job_.grid, commit_.has_value(), *item, position,
                                 ask(body_, worker, *item, false, planned)));
        if (commit_) ask(*commit_, worker, *item, true, planned);
      }
    }
    planned.scratch_bytes_ = Access::scratch_bytes(worker);
    planned.staged_bytes_ = worker.staged_.most_used();

    // The commit ring has a slot for each worker, and one for each other worker's waiting result.
    kernel::detail::Job& job = planned.job_;
    if (commit_)
      job.outline.shared_slots =
          std::max<Index>(2 * std::min(job.grid.workers, job.outline.shares) - 1, 0);
    ScratchAllocator own;
    planned.attach(worker, own, nullptr, {});
    job.worker_bytes = own.bytes();
    planned.memory_ =
        kernel::detail::LaunchMemory(static_cast<int>(job.grid.workers),
                                     options_.deals_ranges ? kernel::detail::Dealing::in_ranges
                                                           : kernel::detail::Dealing::in_turn);
    planned.memory_.add(job);
    plan_.workspace_bytes = planned.memory_.bytes();
    plan_.partial_result_bytes = job.outline.shared_slots * job.slot_bytes;
    planned.plan_ = plan_;
    return {};
  }

  const kernel::detail::Tally& ask(Body body, Worker<Parts>& worker, const schedule::WorkItem& item,
                                   bool commits, PlannedLaunch<Parts>& planned) {
    const auto& tally =
        call(body, worker, item, commit_ ? std::optional(0) : std::nullopt, commits);
    plan_.operations += tally.operations;
    plan_.bytes += tally.bytes;
    Index& bytes =
        commit_ || item.slots.size > 0 ? planned.job_.slot_bytes : planned.own_slot_bytes_;
    bytes = std::max(bytes, Access::state_bytes(worker));
    return tally;
  }

  std::optional<Body> commit_;
};

}  // namespace tilewright::detail
