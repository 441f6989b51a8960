#include "tilewright/ops/explain.hpp"

#include "explaining.hpp"
#include "planning.hpp"

namespace tilewright::ops {
namespace {

using kernel::detail::GemmRecipe;
using tilewright::detail::Candidate;
using tilewright::detail::CostModel;
using tilewright::detail::PlanRequest;
using tilewright::detail::real;

Status list_alternatives(const PlanRequest& request, Explanation& explanation) {
  auto& list = explanation.alternatives;
  TILEWRIGHT_TRY(request.for_each_candidate([&](const Candidate& candidate) {
    const Result<GemmRecipe> recipe = request.fit(candidate);
    if (!recipe.ok()) return;
    const Explanation::Alternative found{GemmPlan(*recipe).choice(), candidate.cycles};
    const auto same = std::find_if(list.begin(), list.end(), [&](const auto& other) {
      return other.choice.pipeline == found.choice.pipeline &&
             other.choice.schedule == found.choice.schedule;
    });
    if (same == list.end()) return list.push_back(found);
    if (found.cycles < same->cycles) *same = found;
  }));
  std::stable_sort(list.begin(), list.end(),
                   [](const auto& x, const auto& y) { return x.cycles < y.cycles; });
  return {};
}

/// Why the plan has this `part`, which is a pipeline or a schedule.
std::string reason_for(std::string_view Choice::*part, const Choice& asked,
                       const Explanation& explanation, std::string_view if_alone) {
  const std::string name(explanation.plan.choice().*part);
  if (asked.*part != "auto") return name + " was asked for.";
  const auto& list = explanation.alternatives;
  const auto is_chosen = [&](const auto& other) { return other.choice.*part == name; };
  const auto chosen = std::find_if(list.begin(), list.end(), is_chosen);
  const auto rival = std::find_if_not(list.begin(), list.end(), is_chosen);
  if (rival == list.end()) return name + " " + std::string(if_alone);

  const std::string rival_name(rival->choice.*part);
  const long percent = std::lround(100 * (rival->cycles / std::max(chosen->cycles, 1.0) - 1));
  if (percent < 1) return name + " is modelled as fast as " + rival_name + ", and is tried first.";
  return name + " is modelled fastest: the next, " + rival_name + ", takes " +
         std::to_string(percent) + "% longer.";
}

std::string reason(const PlanRequest& request, const Choice& asked,
                   const Explanation& explanation) {
  if (const Tuning::Row* row = request.tuned()) return "It was tuned: " + row->source + ".";
  const Index workers = explanation.plan.grid().workers;
  std::string text = detail::reason_for_parts(asked, explanation);
  if (workers < request.most_workers) {
    text += " The work repays " + std::to_string(workers) + " of the " +
            std::to_string(request.most_workers) + " threads.";
  }
  if (request.tuning != nullptr && asked == Choice{}) {
    text += " No tuned row fits this product, target and thread count; " +
            std::to_string(request.tuning->size()) + " are for this CPU.";
  }
  return text;
}

}  // namespace

namespace detail {

Status list_work(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid,
                 std::optional<Dealing> dealing, double first_cycle, WorkOf work_of,
                 WorkDivision& division) {
  using tilewright::detail::nth;
  constexpr Index most_items = Index{1} << 21;
  const schedule::Outline outline = schedule.outline(grid);
  const Index items = outline.own_slots > 0  ? grid.blocks() * grid.k_steps
                      : schedule.is_ragged() ? outline.shares
                                             : std::max(grid.blocks(), outline.shares);
  if (items > most_items) {
    return invalid_value("the plan has ", items, " work items; at most ", most_items,
                         " can be listed, so give a larger tile");
  }

  const auto workers = static_cast<std::size_t>(grid.workers);
  division.work.resize(workers);
  std::vector<double> cycles(workers, first_cycle);
  std::vector<double> loads(workers);
  const kernel::detail::Deal deal{outline.shares,
                                  static_cast<int>(std::min(grid.workers, outline.shares)),
                                  dealing.value_or(Dealing::in_turn)};
  for (Index share = 0; share < outline.shares; ++share) {
    const Index worker = dealing || share < grid.workers
                             ? deal.owner_of(share)
                             : std::ranges::min_element(cycles) - cycles.begin();
    schedule::for_each_item(schedule, grid, share, [&](const schedule::WorkItem& item) {
      const auto [end, work] = work_of(worker, item, nth(cycles, worker));
      nth(division.work, worker).push_back({item, std::exchange(nth(cycles, worker), end), end});
      nth(loads, worker) += work;
    });
  }
  const double most = std::ranges::max(loads);
  division.cycles = std::max(division.cycles, std::ranges::max(cycles));
  division.balance =
      most > 0 ? std::accumulate(loads.begin(), loads.end(), 0.0) / real(grid.workers) / most : 1;
  return {};
}

Status list_work(const GemmRecipe& recipe, const schedule::detail::AnySchedule& schedule,
                 double first_cycle, ItemEnd end_of, Explanation& explanation) {
  const auto work_of = [&](Index worker, const schedule::WorkItem& item, double begin) {
    const auto [m, n, k] = recipe.extent_of(item).shape();
    return ItemWork{end_of(worker, item, begin), real(m) * real(n) * real(k)};
  };
  TILEWRIGHT_TRY(list_work(schedule, recipe.grid, tilewright::detail::dealing_for(recipe),
                           first_cycle, work_of, explanation));
  explanation.arithmetic_intensity =
      recipe.work.operations() / std::max(recipe.work.bytes_moved(), 1.0);
  return {};
}

std::string reason_for_parts(const Choice& asked, const Explanation& explanation) {
  return reason_for(&Choice::pipeline, asked, explanation,
                    "is the one pipeline that suits the shape.") +
         " " +
         reason_for(&Choice::schedule, asked, explanation, "is the one schedule that suits it.");
}

}  // namespace detail

Result<Explanation> explain(const ProductKind& kind, const Execution& execution) {
  const Result<Execution> tuned = detail::with_default_tuning(execution);
  TILEWRIGHT_TRY(tuned.status());
  const Result<PlanRequest> request = detail::request_for(kind, *tuned);
  TILEWRIGHT_TRY(request.status());
  const Result<GemmRecipe> recipe = request->recipe(nullptr);
  TILEWRIGHT_TRY(recipe.status());

  Explanation explanation{{}, GemmPlan(*recipe)};
  const CostModel model(request->work, request->machine, recipe->blocking);
  const auto end_of = [&](Index /*worker*/, const schedule::WorkItem& item, double begin) {
    return begin + model.item_cycles(item, recipe->grid);
  };
  TILEWRIGHT_TRY(detail::list_work(*recipe, request->schedules.data()[recipe->schedule_number], 0,
                                   end_of, explanation));
  TILEWRIGHT_TRY(list_alternatives(*request, explanation));
  explanation.reason = reason(*request, execution.choice, explanation);

  return explanation;
}

}  // namespace tilewright::ops
