#pragma once

#include "tilewright/device/inspector.hpp"
#include "tilewright/device/planner/block_prices.hpp"
#include "tilewright/device/worker.hpp"
#include "tilewright/kernel/commit_ring.hpp"

namespace tilewright::detail {

/// Plans and runs one tile program. It is compiled once for all the bodies of a composition.
template <class Parts>
class Launcher {
  using Access = kernel::detail::WorkerAccess;
  using AnySchedule = schedule::detail::AnySchedule;
  using Pass = kernel::detail::Pass;

 public:
  using Body = FunctionRef<void(Worker<Parts>&, const Item&)>;

  /// Everything is borrowed. `commit` is an InOrder's second body.
  Launcher(Schedules schedules, const Tiling& tiling, const LaunchOptions& options, Body body,
           std::optional<Body> commit)
      : candidates_(schedules),
        options_(options),
        body_(body),
        commit_(commit),
        kind_(options.kind),
        plan_{tiling} {
    if (kind_.shape == GemmShape{})
      kind_.shape = {tiling.rows.size, tiling.columns.size, tiling.depth.size};
    if (kind_.batches == 0) kind_.batches = tiling.batches;
  }

  /// Plans, and goes on to run if `runs`.
  Result<LaunchPlan> process(bool runs) {
    return catching_allocation([&]() -> Result<LaunchPlan> {
      try {
        TILEWRIGHT_TRY(choose());
        TILEWRIGHT_TRY(plan_items());
        if (runs && inspector != nullptr) TILEWRIGHT_TRY(show(*inspector));
        if (runs && (inspector == nullptr || inspector->runs)) TILEWRIGHT_TRY(run());
        return plan_;
      } catch (const Refusal& refusal) {
        return refusal.status;
      }
    });
  }

 private:
  /// Chooses the target, the workers, the blocks and the schedule.
  Status choose() {
    TILEWRIGHT_TRY(plan_.tiling.check());
    TILEWRIGHT_TRY(kind_.check());
    const Result<Isa> isa = Parts::TargetList::choose(options_.context.isa);
    TILEWRIGHT_TRY(isa.status());
    isa_ = *isa;
    const Result<int> threads = options_.context.resolved_threads();
    TILEWRIGHT_TRY(threads.status());
    const Choice choice = given_or_tuned(*threads);
    if (choice.workers) TILEWRIGHT_TRY(check_workers(*choice.workers));
    const Result<int> named = find_named(candidates_, choice.schedule, "schedule");
    TILEWRIGHT_TRY(named.status());
    const Schedules left =
        *named < 0 ? candidates_ : candidates_.subspan(static_cast<std::size_t>(*named), 1);

    Index workers = choice.workers.value_or(*threads);
    std::optional<BlockPrices> prices;
    if (!choice.workers) {
      prices = price(left, workers);
      workers = useful_workers(prices->total(), *threads);
    }
    const Tiling given = std::exchange(plan_.tiling, balanced(plan_.tiling, workers));
    if (given.rows.step() != plan_.tiling.rows.step() ||
        given.columns.step() != plan_.tiling.columns.step())
      prices.reset();
    job_.grid = plan_.tiling.grid(workers);
    schedule_ = left.data();
    // Pricing the body is skipped where it could not change the choice.
    if (workers > 1 && (left.size() > 1 || schedule_->outline(job_.grid).shares < workers))
      choose_cheapest(left, prices ? *prices : price(left, workers));

    if (const auto& swizzle = schedule_->swizzle()) job_.grid.swizzle = *swizzle;
    job_.outline = schedule_->outline(job_.grid);
    if (is_invariant() && (schedule_->splits_k() || job_.outline.shared_slots > 0) &&
        (!schedule_->has_fixed_cuts() || left.size() > 1))
      return refuse_to_split(schedule_->name());
    plan_.schedule = schedule_->name();
    plan_.workers =
        static_cast<int>(plan_.shares_products ? workers : std::min(workers, job_.outline.shares));
    return {};
  }

  /// Returns the caller's choice, or else the tuned one. A tuned block resizes only the axes that
  /// have a positive `least`.
  Choice given_or_tuned(int threads) {
    if (options_.schedule != "auto" || options_.workers)
      return {.schedule = options_.schedule, .workers = options_.workers};
    Choice choice = tuned_choice(kind_, options_.tuning, options_.context, isa_, threads);
    if (candidates_.size() == 1) choice.schedule = "auto";
    const auto cut = [](Axis& axis, Index block) {
      if (axis.least > 0 && block > 0)
        axis = {axis.size, std::min(std::max(block, axis.least), axis.step())};
    };
    cut(plan_.tiling.rows, choice.block->m);
    cut(plan_.tiling.columns, round_up(choice.block->n, tile::panel_width));
    return choice;
  }

  bool is_invariant() const { return options_.context.resolved_batch_invariant(); }

  const arch::Prices& cpu_prices() const {
    Index lanes = 1;
    Parts::TargetList::dispatch(isa_, [&]<class Target>(Target) { lanes = Target::Vector::lanes; });
    return arch::cpu_profile(arch::this_cpu(), lanes).prices;
  }

  /// Calls a body for an item. An InOrder's state is in the shared `slot`.
  const kernel::detail::Tally& call(Body body, Worker<Parts>& worker,
                                    const schedule::WorkItem& work, std::optional<Index> slot = {},
                                    bool commits = false) const {
    Item item = Item::of(work, plan_.tiling, schedule_->is_ragged());
    if (slot) item.continues = commits;
    Access::begin(worker, work, item, slot);
    body(worker, item);
    poll_interrupt();
    return Access::tally(worker);
  }

  /// Prices the blocks. If only one schedule is left, its own items are priced, as it may leave out
  /// some blocks of the grid.
  BlockPrices price(Schedules left, Index workers) {
    const schedule::Grid grid = plan_.tiling.grid(workers);
    BlockPrices prices(grid, cpu_prices());
    begin_products(1);
    Worker<Parts> worker(Pass::price, isa_, *products_);
    schedule_ = left.size() == 1 ? left.data() : schedule::Auto::schedules.data();
    const Index shares = schedule_->outline(grid).shares;
    for (Index share = 0; share < shares; ++share) {
      schedule::for_each_item(*schedule_, grid, share, [&](const schedule::WorkItem& item) {
        const kernel::detail::Tally& tally = call(body_, worker, item);
        prices.add(item, tally, Access::state_bytes(worker));
      });
      // The rest cannot change the choice once every worker is needed and has whole blocks to do.
      const bool wants_all = useful_workers(prices.total(), static_cast<int>(workers)) == workers;
      if (wants_all && shares >= workers && (!prices.can_split() || workers == 1)) break;
    }
    return prices;
  }

  /// Picks the fastest schedule, or decides that the workers should share each product.
  void choose_cheapest(Schedules left, const BlockPrices& prices) {
    const bool may_split = prices.can_split() && !is_invariant();
    double least = std::numeric_limits<double>::infinity();
    for (const AnySchedule& candidate : left) {
      const bool is_eligible = !candidate.on_request() && (may_split || !candidate.splits_k());
      if (!is_eligible && left.size() > 1) continue;
      if (const double cycles = prices.cycles(candidate, job_.grid); cycles < least) {
        least = cycles;
        schedule_ = &candidate;
      }
    }
    if (std::isinf(least)) schedule_ = left.data();
    plan_.shares_products = !may_split &&
                            schedule_->outline(job_.grid).shares < job_.grid.workers &&
                            prices.cycles_sharing_products(job_.grid.workers) < least;
    if (plan_.shares_products) job_.grid.workers = 1;
  }

  void begin_products(int workers) {
    products_.emplace(
        LaunchProducts<Parts>{{{.context = options_.context}, options_.activations, workers}});
  }

  /// Calls the body for its items without touching memory, so that any error is found before a
  /// write, and lays out the workspace for what it needs.
  Status plan_items() {
    begin_products(plan_.shares_products ? plan_.workers : 1);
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

  /// Reports the planned launch to an inspector.
  Status show(Inspector& to) {
    if (!to.observe) return {};
    Worker<Parts> worker(Pass::price, isa_, *products_);
    const auto price = [&](const schedule::WorkItem& item) { return call(body_, worker, item); };
    Status status = (*to.observe)({kind_, options_.context, isa_, plan_, job_.grid, *schedule_,
                                   candidates_, cpu_prices(), price});
    to.is_open = false;
    to.row = nullptr;
    return status;
  }

  CallFacts facts() const {
    CallFacts told{kind_.name, kind_.shape,    kind_.batches,    products_->a, products_->b,
                   kind_.name, plan_.schedule, plan_.operations, plan_.bytes};
    told.isa = name_of(isa_);
    told.multiplied = products_->gemm.multiplied();
    if (options_.annotate) (*options_.annotate)(told);
    return told;
  }

  Schedules candidates_;
  const LaunchOptions& options_;
  Body body_;
  std::optional<Body> commit_;
  ProgramKind kind_;

  LaunchPlan plan_;
  Isa isa_ = Isa::portable;
  const AnySchedule* schedule_ = nullptr;
  kernel::detail::Job job_;
  kernel::detail::LaunchMemory memory_;
  std::optional<LaunchProducts<Parts>> products_;

  Index scratch_bytes_ = 0;
  Index own_slot_bytes_ = 0;
  Index staged_bytes_ = 0;
};

}  // namespace tilewright::detail
