#pragma once

#include "tilewright/device/launch_plan.hpp"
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
      : schedules_(schedules), options_(options), body_(body), commit_(commit), plan_{tiling} {}

  /// Plans, and goes on to run if `runs`.
  Result<LaunchPlan> process(bool runs) {
    return catching_allocation([&]() -> Result<LaunchPlan> {
      try {
        TILEWRIGHT_TRY(choose());
        TILEWRIGHT_TRY(plan_items());
        if (runs) TILEWRIGHT_TRY(run());
        return plan_;
      } catch (const Refusal& refusal) {
        return refusal.status;
      }
    });
  }

 private:
  /// Settles the target, the workers, the blocks and the schedule.
  Status choose() {
    TILEWRIGHT_TRY(plan_.tiling.check());
    TILEWRIGHT_TRY(check_name(options_.name));
    const Result<Isa> isa = Parts::TargetList::choose(options_.context.isa);
    TILEWRIGHT_TRY(isa.status());
    isa_ = *isa;
    const Result<int> named = find_named(schedules_, options_.schedule, "schedule");
    TILEWRIGHT_TRY(named.status());
    const Schedules candidates =
        *named < 0 ? schedules_ : schedules_.subspan(static_cast<std::size_t>(*named), 1);
    const Result<Index> most = most_workers();
    TILEWRIGHT_TRY(most.status());

    Index workers = *most;
    std::optional<BlockPrices> prices;
    if (!options_.workers) {
      prices = price(candidates, workers);
      workers = useful_workers(prices->total(), static_cast<int>(workers));
    }
    const Tiling given = std::exchange(plan_.tiling, balanced(plan_.tiling, workers));
    if (given.rows.step() != plan_.tiling.rows.step() ||
        given.columns.step() != plan_.tiling.columns.step())
      prices.reset();
    grid_ = plan_.tiling.grid(workers);
    schedule_ = candidates.data();
    // The body is not priced where that could change nothing.
    if (workers > 1 && (candidates.size() > 1 || schedule_->outline(grid_).shares < workers))
      choose_cheapest(candidates, prices ? *prices : price(candidates, workers));

    if (const auto& swizzle = schedule_->swizzle()) grid_.swizzle = *swizzle;
    outline_ = schedule_->outline(grid_);
    if (is_invariant() && (schedule_->splits_k() || outline_.shared_slots > 0) &&
        (!schedule_->has_fixed_cuts() || candidates.size() > 1))
      return refuse_to_split(schedule_->name());
    callers_ = static_cast<int>(std::min(grid_.workers, outline_.shares));
    plan_.schedule = schedule_->name();
    plan_.workers = plan_.shares_products ? static_cast<int>(workers) : callers_;
    return {};
  }

  static Status check_name(std::string_view name) {
    if (std::ranges::all_of(name, [](u8 c) { return std::isalnum(c) != 0 || c == '_'; })) return {};
    return invalid_value("name is '", name, "'; it must be of letters, digits and underscores");
  }

  bool is_invariant() const { return options_.context.resolved_batch_invariant(); }

  Result<Index> most_workers() const {
    if (options_.workers) {
      TILEWRIGHT_TRY(check_workers(*options_.workers));
      return *options_.workers;
    }
    const Result<Executor*> executor = options_.context.resolved_executor();
    TILEWRIGHT_TRY(executor.status());
    return std::clamp((*executor)->concurrency(), 1, max_threads);
  }

  /// A lone schedule is priced by its own items, as it may leave out some blocks of the grid.
  BlockPrices price(Schedules candidates, Index workers) {
    const schedule::Grid grid = plan_.tiling.grid(workers);
    BlockPrices prices(grid);
    begin_products(1);
    Worker<Parts> worker(Pass::price, isa_, *products_);
    const AnySchedule& whole_blocks = schedule::Auto::schedules.front();
    const AnySchedule& priced = candidates.size() == 1 ? candidates.front() : whole_blocks;
    const Index shares = priced.outline(grid).shares;
    for (Index share = 0; share < shares; ++share) {
      schedule::for_each_item(priced, grid, share, [&](const schedule::WorkItem& item) {
        body_(worker, Access::begin(worker, item, plan_.tiling));
        prices.add(item, Access::tally(worker), Access::state_bytes(worker));
      });
      // The rest could change nothing once every worker is wanted, and has whole blocks to do.
      const bool wants_all = useful_workers(prices.total(), static_cast<int>(workers)) == workers;
      if (wants_all && shares >= workers && (!prices.can_split() || workers == 1)) break;
      poll_interrupt();
    }
    return prices;
  }

  void choose_cheapest(Schedules candidates, const BlockPrices& prices) {
    const bool may_split = prices.can_split() && !is_invariant();
    double least = std::numeric_limits<double>::infinity();
    for (const AnySchedule& candidate : candidates) {
      const bool is_eligible = !candidate.on_request() && (may_split || !candidate.splits_k());
      if (!is_eligible && candidates.size() > 1) continue;
      if (const double cycles = prices.cycles(candidate, grid_); cycles < least) {
        least = cycles;
        schedule_ = &candidate;
      }
    }
    plan_.shares_products = !may_split && schedule_->outline(grid_).shares < grid_.workers &&
                            prices.cycles_sharing_products(grid_.workers) < least;
    if (plan_.shares_products) grid_.workers = 1;
  }

  void begin_products(int workers) {
    products_.emplace(
        LaunchProducts<Parts>{{{.context = options_.context}, options_.activations, workers}});
  }

  /// Asks the body about every item, so that whatever it would refuse is refused before any write.
  Status plan_items() {
    begin_products(plan_.shares_products ? plan_.workers : 1);
    Worker<Parts> worker(Pass::plan, isa_, *products_);
    const auto ask = [&](Body body, const schedule::WorkItem& item, bool commits) {
      const std::optional<Index> slot = commit_ ? std::optional(0) : std::nullopt;
      body(worker, Access::begin(worker, item, plan_.tiling, slot, commits));
      plan_.operations += Access::tally(worker).operations;
      plan_.bytes += Access::tally(worker).bytes;
    };
    for (Index share = 0; share < outline_.shares; ++share) {
      for (Index position = 0; const auto item = schedule_->item(grid_, share, position);
           ++position) {
        ask(body_, *item, false);
        TILEWRIGHT_TRY(check_cut(*item, position, Access::tally(worker)));
        if (commit_) ask(*commit_, *item, true);
        poll_interrupt();
      }
    }
    scratch_bytes_ = Access::scratch_bytes(worker);
    state_bytes_ = Access::state_bytes(worker);
    staged_bytes_ = worker.staged_.most_used();

    ScratchAllocator own;
    attach(worker, own, {}, {});
    worker_bytes_ = own.bytes();
    ScratchAllocator shared;
    take_shared(shared);
    plan_.workspace_bytes = shared.bytes() + callers_ * worker_bytes_;
    return {};
  }

  /// That the body is ready for the way in which the schedule has cut this item's block.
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
    if (item.k_steps.size < grid_.k_steps && tally.states == 0)
      return refuse("cuts the depth, so the body must keep its results in a state");
    return {};
  }

  /// A ring needs a slot for each worker, and one for each other that may be waiting to commit.
  Index shared_slots() const {
    return commit_ ? std::max(2 * callers_ - 1, 0) : outline_.shared_slots;
  }

  kernel::detail::StateSlots take_shared(ScratchAllocator& memory) const {
    return {.shared = memory.take<std::byte>(shared_slots() * state_bytes_),
            .arrivals = memory.take<Index>(shared_slots()),
            .bytes = state_bytes_};
  }

  void attach(Worker<Parts>& worker, ScratchAllocator& memory, kernel::detail::StateSlots slots,
              Tracer tracer) const {
    slots.own = memory.take<std::byte>(commit_ ? 0 : (1 + outline_.own_slots) * state_bytes_);
    worker.staged_ = {memory.take<std::byte>(staged_bytes_), staged_bytes_};
    worker.memory_ = memory.take<std::byte>(products_->staged_bytes + products_->other_bytes);
    Access::attach(worker, {memory.take<std::byte>(scratch_bytes_), scratch_bytes_}, slots, tracer);
  }

  Status run() {
    const auto on_workers = [&](const Workers& workers, std::byte* workspace) {
      ScratchAllocator shared(workspace);
      const kernel::detail::StateSlots slots = take_shared(shared);
      std::fill_n(slots.arrivals, shared_slots(), 0);
      kernel::detail::ShareQueue queue(callers_);
      kernel::detail::CommitRing ring(outline_.shares, shared_slots(), slots.arrivals);
      workers.first(callers_).run([&](int number, Tracer tracer) {
        Worker<Parts> worker(Pass::run, isa_, *products_);
        ScratchAllocator own(workspace + shared.bytes() + number * worker_bytes_);
        attach(worker, own, slots, tracer);
        worker.team_ = plan_.shares_products ? workers : workers.alone(tracer);
        if (commit_) return ring.run(in_slot(worker, false), in_slot(worker, true), tracer);
        for (Index share = number; share < outline_.shares; share = queue.claim()) {
          schedule::for_each_item(*schedule_, grid_, share, [&](const schedule::WorkItem& item) {
            body_(worker, Access::begin(worker, item, plan_.tiling));
            poll_interrupt();
          });
        }
      });
    };
    return with_workers(
        options_.context, plan_.workers, plan_.workspace_bytes, nullptr, [&] { return facts(); },
        on_workers);
  }

  /// Calls a body for the one item of a share, with its state in a slot of the ring.
  auto in_slot(Worker<Parts>& worker, bool commits) const {
    return [this, &worker, commits](Index share, Index slot) {
      if (const auto item = schedule_->item(grid_, share, 0))
        (commits ? *commit_ : body_)(worker,
                                     Access::begin(worker, *item, plan_.tiling, slot, commits));
    };
  }

  CallFacts facts() const {
    const Tiling& tiling = plan_.tiling;
    return {options_.name,
            options_.shape.value_or(
                GemmShape{tiling.rows.size, tiling.columns.size, tiling.depth.size}),
            options_.matrices.value_or(tiling.batches),
            products_->a,
            products_->b,
            options_.name,
            plan_.schedule,
            plan_.operations,
            plan_.bytes,
            nullptr,
            name_of(isa_),
            products_->gemm.multiplied()};
  }

  Schedules schedules_;
  const LaunchOptions& options_;
  Body body_;
  std::optional<Body> commit_;

  LaunchPlan plan_;
  Isa isa_ = Isa::portable;
  const AnySchedule* schedule_ = nullptr;
  schedule::Grid grid_;
  schedule::Outline outline_;
  int callers_ = 0;  ///< The workers that call the body.
  std::optional<LaunchProducts<Parts>> products_;

  Index scratch_bytes_ = 0;
  Index state_bytes_ = 0;
  Index staged_bytes_ = 0;
  Index worker_bytes_ = 0;
};

}  // namespace tilewright::detail
