#include "explaining.hpp"
#include "inspecting.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::Inspector;
using tilewright::detail::LaunchRecord;

void list_schedules(const LaunchRecord& launch, CallExplanation& explanation) {
  auto& list = explanation.alternatives;
  if (launch.rivals.empty()) list.push_back({explanation.choice, explanation.cycles});
  for (const auto& [name, cycles] : launch.rivals) {
    list.push_back({explanation.choice, cycles});
    list.back().choice.schedule = name;
  }
  std::ranges::stable_sort(list, {}, &WorkDivision::Alternative::cycles);
}

std::string reason_for_launch(const LaunchRecord& launch, const CallExplanation& explanation) {
  if (launch.source.row != nullptr) return "It was tuned: " + launch.source.row->source + ".";
  const std::string text = launch.source.is_open ? "" : "The caller made some of the choices. ";
  if (launch.plan.shares_products)
    return text + "There are too few blocks, so the workers share each product.";
  if (launch.schedule.is_ragged())
    return text + "The blocks differ in size, so the largest go first, and the last may be split.";
  return text + std::string(explanation.choice.schedule) + " was chosen from " +
         std::to_string(explanation.alternatives.size()) + " schedule(s) that suit the body.";
}

Result<CallExplanation> explain_launch(const LaunchRecord& launch) {
  CallExplanation explanation{
      {},          StoredProgramKind::of(launch.kind), detail::choice_of(launch),
      launch.grid, launch.plan.workspace_bytes,        launch.plan.partial_result_bytes};
  double operations = 0;
  double bytes = 0;
  const auto work_of = [&](Index /*worker*/, const schedule::WorkItem& item, double begin) {
    const kernel::detail::Tally tally = launch.price(item);
    operations += tally.operations;
    bytes += tally.bytes;
    return detail::ItemWork{begin + tally.cycles, tally.cycles};
  };
  TILEWRIGHT_TRY(
      detail::list_work(launch.schedule, launch.grid, std::nullopt, 0, work_of, explanation));
  explanation.arithmetic_intensity = operations / std::max(bytes, 1.0);
  list_schedules(launch, explanation);
  explanation.reason = reason_for_launch(launch, explanation);
  return explanation;
}

}  // namespace

Result<std::vector<CallExplanation>> explain_call(FunctionRef<Status()> call, bool runs) {
  std::vector<CallExplanation> all;
  Inspector inspector{.runs = runs};
  const auto observe = [&](const LaunchRecord& launch) {
    Result<CallExplanation> explanation = explain_launch(launch);
    if (explanation.ok()) all.push_back(std::move(*explanation));
    return explanation.status();
  };
  inspector.observe = observe;
  TILEWRIGHT_TRY(detail::inspect(inspector, call));
  if (all.empty()) return detail::refuse_call_without_launch();
  return all;
}

}  // namespace tilewright::ops
