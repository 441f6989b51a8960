#include "explaining.hpp"
#include "inspecting.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::Inspector;
using tilewright::detail::LaunchRecord;

/// The cost model's price of an item, with that of merging it if it is a piece of a split block.
double cycles_of(const LaunchRecord& launch, const schedule::WorkItem& item) {
  return launch.price(item).cycles + (item.slots.size > 0 ? launch.prices.per_program_piece : 0);
}

/// The schedules that the launch might have chosen for the same blocks and workers.
void list_schedules(const LaunchRecord& launch, CallExplanation& explanation) {
  const auto first = launch.schedule.outline(launch.grid).shares > 0
                         ? launch.schedule.item(launch.grid, 0, 0)
                         : std::nullopt;
  const bool may_split =
      first && launch.price(*first).combines && !launch.context.resolved_batch_invariant();
  for (const auto& candidate : launch.candidates) {
    const bool is_chosen = &candidate == &launch.schedule;
    if (!is_chosen && (candidate.on_request() || (candidate.splits_k() && !may_split))) continue;
    Choice choice = explanation.choice;
    if (!is_chosen) choice.schedule = candidate.name();
    explanation.alternatives.push_back(
        {choice,
         tilewright::detail::makespan(candidate, launch.grid, launch.prices,
                                      [&](const auto& item) { return cycles_of(launch, item); })});
  }
  std::ranges::stable_sort(explanation.alternatives, {}, &WorkDivision::Alternative::cycles);
}

std::string reason_for_launch(const LaunchRecord& launch, const Inspector& inspector,
                              const CallExplanation& explanation) {
  if (inspector.row != nullptr) return "It was tuned: " + inspector.row->source + ".";
  std::string text = inspector.is_open ? "" : "The caller made some of the choices. ";
  if (launch.plan.shares_products)
    return text + "There are too few blocks, so the workers share each product.";
  if (launch.schedule.is_ragged())
    return text + "The blocks differ in size, so the largest go first, and the last may be split.";
  return text + std::string(explanation.choice.schedule) + " was chosen from " +
         std::to_string(explanation.alternatives.size()) + " schedule(s) that suit the body.";
}

Result<CallExplanation> explain_launch(const LaunchRecord& launch, const Inspector& inspector) {
  CallExplanation explanation{
      {},          StoredProgramKind::of(launch.kind), detail::choice_of(launch),
      launch.grid, launch.plan.workspace_bytes,        launch.plan.partial_result_bytes};
  double operations = 0;
  double bytes = 0;
  const auto work_of = [&](Index /*worker*/, const schedule::WorkItem& item, double begin) {
    const kernel::detail::Tally tally = launch.price(item);
    operations += tally.operations;
    bytes += tally.bytes;
    return detail::ItemWork{begin + cycles_of(launch, item), tally.cycles};
  };
  TILEWRIGHT_TRY(detail::list_work(launch.schedule, launch.grid, detail::Dealing::to_the_first_free,
                                   0, work_of, explanation));
  explanation.arithmetic_intensity = operations / std::max(bytes, 1.0);
  list_schedules(launch, explanation);
  explanation.reason = reason_for_launch(launch, inspector, explanation);
  return explanation;
}

}  // namespace

Result<std::vector<CallExplanation>> explain_call(FunctionRef<Status()> call, bool runs) {
  std::vector<CallExplanation> all;
  Inspector inspector{.runs = runs};
  const auto observe = [&](const LaunchRecord& launch) {
    Result<CallExplanation> explanation = explain_launch(launch, inspector);
    if (explanation.ok()) all.push_back(std::move(*explanation));
    return explanation.status();
  };
  inspector.observe = observe;
  TILEWRIGHT_TRY(detail::inspect(inspector, call));
  if (all.empty()) return detail::refuse_call_without_launch();
  return all;
}

}  // namespace tilewright::ops
