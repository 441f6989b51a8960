#pragma once

#include "tilewright/device/inspector.hpp"
#include "tilewright/device/planned_launch.hpp"
#include "tilewright/device/planner/block_prices.hpp"

namespace tilewright::detail {

/// Chooses a tile program's target, workers, blocks and schedule, from the prices of its body.
template <class Parts>
class LaunchChooser {
 protected:
  using Access = kernel::detail::WorkerAccess;
  using AnySchedule = schedule::detail::AnySchedule;
  using Pass = kernel::detail::Pass;

 public:
  using Body = typename PlannedLaunch<Parts>::Body;

 protected:
  /// Everything is borrowed.
  LaunchChooser(Schedules schedules, const Tiling& tiling, const LaunchOptions& options, Body body)
      : options_(options),
        body_(body),
        kind_(options.kind),
        plan_{tiling},
        candidates_(schedules),
        source_(options.source) {
    if (kind_.shape == GemmShape{})
      kind_.shape = {tiling.rows.size, tiling.columns.size, tiling.depth.size};
    if (kind_.batches == 0) kind_.batches = tiling.batches;
  }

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
    const Schedules open =
        *named < 0 ? candidates_ : candidates_.subspan(static_cast<std::size_t>(*named), 1);
    schedule_ = open.data();
    if (options_.samples.empty() && open.size() == 1) TILEWRIGHT_TRY(check_ragged_blocks());

    Index workers = choice.workers.value_or(*threads);
    std::optional<BlockPrices> prices;
    if (!choice.workers) {
      prices = price(open, workers, false);
      workers = useful_workers(prices->total(), *threads);
    }
    const Tiling given = std::exchange(plan_.tiling, balanced(plan_.tiling, workers));
    if (given.rows.step() != plan_.tiling.rows.step() ||
        given.columns.step() != plan_.tiling.columns.step())
      prices.reset();
    job_.grid = plan_.tiling.grid(workers);
    // Pricing the body is skipped where it could not change the choice.
    if (workers > 1 && (open.size() > 1 || schedule_->outline(job_.grid).shares < workers))
      choose_cheapest(open, prices ? *prices : price(open, workers, false));

    if (const auto& swizzle = schedule_->swizzle()) job_.grid.swizzle = *swizzle;
    job_.outline = schedule_->outline(job_.grid);
    const bool splits = job_.outline.shared_slots > 0;
    if (is_invariant() && (schedule_->splits_k() || splits) &&
        (!schedule_->has_fixed_cuts() || open.size() > 1))
      return refuse_to_split(schedule_->name());
    plan_.schedule = !schedule_->is_ragged() ? schedule_->name()
                     : splits                ? "stream_k"
                                             : "data_parallel";
    plan_.workers =
        static_cast<int>(plan_.shares_products ? workers : std::min(workers, job_.outline.shares));
    return {};
  }

  const kernel::detail::Tally& call(Body body, Worker<Parts>& worker,
                                    const schedule::WorkItem& work, std::optional<Index> slot = {},
                                    bool commits = false) const {
    return call_body(body, worker, plan_.tiling, *schedule_, work, slot, commits);
  }

  LaunchProducts<Parts> products_for(int workers) const {
    return {{{.context = options_.context}, options_.activations, workers}};
  }

  /// Reports the choice to an inspector, with the prices of the schedules that it was made from.
  Status report(const Inspector& inspector) const {
    if (!inspector.observe) return {};
    std::vector<std::pair<std::string_view, double>> rivals;
    if (candidates_.size() > 1) {
      const BlockPrices prices = price(candidates_, job_.grid.workers, true);
      for (const AnySchedule& candidate : candidates_) {
        if (&candidate == schedule_ || is_eligible(candidate, prices))
          rivals.emplace_back(candidate.name(), prices.cycles(candidate, job_.grid));
      }
    }
    LaunchProducts<Parts> products = products_for(1);
    Worker<Parts> worker(Pass::price, isa_, products);
    const auto ask = [&](const schedule::WorkItem& item) { return call(body_, worker, item); };
    return (*inspector.observe)(
        {kind_, options_.context, isa_, source_, plan_, job_.grid, *schedule_, rivals, ask});
  }

  const LaunchOptions& options_;
  Body body_;
  ProgramKind kind_;
  LaunchPlan plan_;
  Isa isa_ = Isa::portable;
  const AnySchedule* schedule_ = nullptr;
  kernel::detail::Job job_;

 private:
  bool is_invariant() const { return options_.context.resolved_batch_invariant(); }

  /// Returns the caller's choice, or else the tuned one. A tuned block resizes only the axes that
  /// have a positive `least`.
  Choice given_or_tuned(int threads) {
    if (options_.schedule != "auto" || options_.workers)
      return {.schedule = options_.schedule, .workers = options_.workers};
    const Choice choice = tuned_choice(kind_, options_, isa_, threads, candidates_, source_);
    const auto cut = [](Axis& axis, Index block, Index multiple) {
      if (axis.least > 0 && block > 0)
        axis = {axis.size, std::min(round_up(std::max(block, axis.least), multiple), axis.step())};
    };
    cut(plan_.tiling.rows, choice.block->m, 1);
    cut(plan_.tiling.columns, choice.block->n, tile::panel_width);
    return choice;
  }

  /// The author lists a ragged schedule's blocks, so they are checked against the tiling.
  Status check_ragged_blocks() const {
    if (!schedule_->is_ragged()) return {};
    if (plan_.tiling.rows.least > 0 || plan_.tiling.columns.least > 0)
      return invalid_value("a ragged schedule names its blocks, so no axis may have a `least`");
    const schedule::Grid grid = plan_.tiling.grid(1);
    const auto refuse = [](const schedule::WorkItem& item, const auto&... why) {
      return invalid_value("the schedule's block at batch ", item.batch, ", row ", item.row,
                           " and column ", item.column, " ", why...);
    };
    std::vector<std::array<Index, 3>> blocks;
    for (Index share = 0, shares = schedule_->outline(grid).shares; share < shares; ++share) {
      const schedule::WorkItem item = *schedule_->item(grid, share, 0);
      if (!grid.holds(item)) {
        return refuse(item, "has steps ", item.k_steps.begin, " to ", item.k_steps.end(),
                      "; it must lie within the tiling's ", grid.batches, "x", grid.rows, "x",
                      grid.columns, " blocks of ", grid.k_steps, " steps");
      }
      if (item.slots.size == 0 || item.slot == item.slots.begin)
        blocks.push_back({item.batch, item.row, item.column});
    }
    std::sort(blocks.begin(), blocks.end());
    const auto twice = std::adjacent_find(blocks.begin(), blocks.end());
    if (twice == blocks.end()) return {};
    return refuse({(*twice)[0], (*twice)[1], (*twice)[2], {}},
                  "is listed twice; list it once, and have the body skip the steps between");
  }

  /// Prices the blocks: `all` of them, or as many as could change the choice. If only one schedule
  /// is open, its own items are priced, as it may leave out some blocks of the grid.
  BlockPrices price(Schedules open, Index workers, bool all) const {
    const schedule::Grid grid = plan_.tiling.grid(workers);
    LaunchProducts<Parts> products = products_for(1);
    Worker<Parts> worker(Pass::price, isa_, products);
    BlockPrices prices(grid, arch::cpu_profile(arch::this_cpu(), worker.lanes_).prices);
    const AnySchedule& priced = open.size() == 1 ? open.front() : schedule::Auto::schedules.front();
    const Index shares = priced.outline(grid).shares;
    for (Index share = 0; share < shares; ++share) {
      schedule::for_each_item(priced, grid, share, [&](const schedule::WorkItem& item) {
        if (!grid.holds(item))
          throw Refusal(
              invalid_value("schedule '", priced.name(), "' has an item outside the tiling"));
        const kernel::detail::Tally& tally = call(body_, worker, item);
        prices.add(item, tally, Access::state_bytes(worker));
      });
      // The rest cannot change the choice once every worker is needed and has whole blocks to do.
      const bool wants_all = useful_workers(prices.total(), static_cast<int>(workers)) == workers;
      if (!all && wants_all && shares >= workers && (!prices.can_split() || workers == 1)) break;
    }
    return prices;
  }

  bool may_split(const BlockPrices& prices) const { return prices.can_split() && !is_invariant(); }

  bool is_eligible(const AnySchedule& candidate, const BlockPrices& prices) const {
    return !candidate.on_request() && (may_split(prices) || !candidate.splits_k());
  }

  /// Picks the fastest schedule, or decides that the workers should share each product.
  void choose_cheapest(Schedules open, const BlockPrices& prices) {
    double least = std::numeric_limits<double>::infinity();
    for (const AnySchedule& candidate : open) {
      if (!is_eligible(candidate, prices) && open.size() > 1) continue;
      if (const double cycles = prices.cycles(candidate, job_.grid); cycles < least) {
        least = cycles;
        schedule_ = &candidate;
      }
    }
    plan_.shares_products = !may_split(prices) &&
                            schedule_->outline(job_.grid).shares < job_.grid.workers &&
                            prices.cycles_sharing_products(job_.grid.workers) < least;
    if (plan_.shares_products) job_.grid.workers = 1;
  }

  Schedules candidates_;
  ChoiceSource source_;
};

}  // namespace tilewright::detail
