#pragma once

#include "tilewright/device/launch_chooser.hpp"
#include "tilewright/kernel/commit_ring.hpp"

namespace tilewright::detail {

/// Plans and runs one tile program. It is compiled once for all the bodies of a composition.
template <class Parts>
class Launcher : LaunchChooser<Parts> {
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

  /// Plans, and goes on to run if `runs`.
  Result<LaunchPlan> process(bool runs) {
    return catching_allocation([&]() -> Result<LaunchPlan> {
      try {
        TILEWRIGHT_TRY(this->choose());
        TILEWRIGHT_TRY(plan_items());
        if (runs && inspector != nullptr) TILEWRIGHT_TRY(this->report(*inspector));
        if (runs && (inspector == nullptr || inspector->runs)) TILEWRIGHT_TRY(run());
        return plan_;
      } catch (const Refusal& refusal) {
        return refusal.status;
      }
    });
  }

 private:
  /// Calls the body for its items without touching memory, so that any error is found before a
  /// write, and lays out the workspace for what it needs.
  Status plan_items() {
    products_.emplace(this->products_for(plan_.shares_products ? plan_.workers : 1));
    const std::span<const Index> samples = options_.samples;
    Worker<Parts> worker(samples.empty() ? Pass::plan : Pass::size, isa_, *products_);
    for (Index i = 0; i < (samples.empty() ? job_.outline.shares : std::ssize(samples)); ++i) {
      const Index share = samples.empty() ? i : nth(samples, i);
      TILEWRIGHT_TRY(check_within("sampled shares", {share, 1}, job_.outline.shares));
      for (Index position = 0; const auto item = schedule_->item(job_.grid, share, position);
           ++position) {
        TILEWRIGHT_TRY(check_cut(*item, position, ask(body_, worker, *item, false)));
        if (commit_) ask(*commit_, worker, *item, true);
      }
    }
    scratch_bytes_ = Access::scratch_bytes(worker);
    staged_bytes_ = worker.staged_.most_used();

    // The commit ring has a slot for each worker, and one for each other worker's waiting result.
    if (commit_)
      job_.outline.shared_slots =
          std::max<Index>(2 * std::min(job_.grid.workers, job_.outline.shares) - 1, 0);
    ScratchAllocator own;
    attach(worker, own, nullptr, {});
    job_.worker_bytes = own.bytes();
    memory_ = kernel::detail::LaunchMemory(static_cast<int>(job_.grid.workers));
    memory_.add(job_);
    plan_.workspace_bytes = memory_.bytes();
    plan_.partial_result_bytes = job_.outline.shared_slots * job_.slot_bytes;
    return {};
  }

  const kernel::detail::Tally& ask(Body body, Worker<Parts>& worker, const schedule::WorkItem& item,
                                   bool commits) {
    const auto& tally =
        call(body, worker, item, commit_ ? std::optional(0) : std::nullopt, commits);
    plan_.operations += tally.operations;
    plan_.bytes += tally.bytes;
    Index& bytes = commit_ || item.slots.size > 0 ? job_.slot_bytes : own_slot_bytes_;
    bytes = std::max(bytes, Access::state_bytes(worker));
    return tally;
  }

  /// Checks that the body supports the way in which the schedule has cut this item's block.
  Status check_cut(const schedule::WorkItem& item, Index position,
                   const kernel::detail::Tally& tally) const {
    const auto refuse = [&](std::string_view why) {
      return invalid_value("schedule '", schedule_->name(), "' ", why);
    };
    if (commit_ && tally.combines) return invalid_value("an InOrder's body must not call combine");
    if (commit_)
      return position == 0 ? Status()
                           : refuse("has shares of several items; InOrder needs one each");
    if (item.slots.size > 0 && !tally.combines)
      return refuse("splits the depth between workers, so the body must call combine");
    if (item.k_steps.size < job_.grid.k_steps && !schedule_->is_ragged() && tally.states == 0)
      return refuse("cuts the depth, so the body must keep its results in a state");
    return {};
  }

  /// Divides one worker's memory into its regions. Planning calls it to measure them.
  void attach(Worker<Parts>& worker, ScratchAllocator& memory, const kernel::detail::Items* items,
              Tracer tracer) const {
    const kernel::detail::StateSlots slots{
        memory.take<std::byte>((1 + job_.outline.own_slots) * own_slot_bytes_), own_slot_bytes_,
        items, job_.slot_bytes};
    worker.staged_ = {memory.take<std::byte>(staged_bytes_), staged_bytes_};
    worker.memory_ = memory.take<std::byte>(products_->staged_bytes + products_->other_bytes);
    Access::attach(worker, {memory.take<std::byte>(scratch_bytes_), scratch_bytes_}, slots, tracer);
  }

  Status run() {
    const auto on_workers = [&](const Workers& workers, std::byte* workspace) {
      kernel::detail::CommitRing ring(job_.outline.shares, job_.outline.shared_slots,
                                      job_.arrivals(workspace));
      const auto kernel = [&](const kernel::detail::Job& /*job*/, kernel::detail::Items& items,
                              std::byte* scratch, Tracer tracer) {
        Worker<Parts> worker(Pass::run, isa_, *products_);
        ScratchAllocator own(scratch);
        attach(worker, own, &items, tracer);
        worker.team_ = plan_.shares_products ? workers : workers.alone(tracer);
        if (commit_) return ring.run(in_slot(worker, false), in_slot(worker, true), tracer);
        while (const auto item = items.next()) call(body_, worker, *item);
      };
      kernel::detail::run_jobs(std::span(&std::as_const(job_), 1), memory_, schedule_, workers,
                               workspace, kernel);
    };
    return with_workers(
        options_.context, plan_.workers, plan_.workspace_bytes, nullptr, [&] { return facts(); },
        on_workers);
  }

  /// Returns a function that calls a body for a share's one item, with its state in a ring slot.
  auto in_slot(Worker<Parts>& worker, bool commits) const {
    return [this, &worker, commits](Index share, Index slot) {
      if (const auto item = schedule_->item(job_.grid, share, 0))
        call(commits ? *commit_ : body_, worker, *item, slot, commits);
    };
  }

  CallFacts facts() const {
    CallFacts told{kind_.name, kind_.shape,    kind_.batches,    products_->a, products_->b,
                   kind_.name, plan_.schedule, plan_.operations, plan_.bytes};
    told.isa = name_of(isa_);
    told.multiplied = products_->gemm.multiplied();
    if (options_.annotate) (*options_.annotate)(told);
    return told;
  }

  std::optional<Body> commit_;
  kernel::detail::LaunchMemory memory_;
  std::optional<LaunchProducts<Parts>> products_;

  Index scratch_bytes_ = 0;
  Index own_slot_bytes_ = 0;
  Index staged_bytes_ = 0;
};

}  // namespace tilewright::detail
