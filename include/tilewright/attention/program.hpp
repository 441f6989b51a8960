#pragma once

#include "tilewright/attention/block.hpp"
#include "tilewright/attention/facts.hpp"
#include "tilewright/attention/planner.hpp"

// Attention's tile program. It does not depend on the variant, and so is compiled once for them
// all.

namespace tilewright::attention::detail {

using UseRecipe = FunctionRef<Status(const Call&, const Recipe&, const Scorer&)>;

/// Returns the body. It borrows the arguments.
template <class Storage>
auto body_of(const Call& call, const Recipe& recipe, const Scorer& scorer) {
  return [&]<class Worker>(Worker& worker, const Item& item) {
    Block<Storage, Worker>(call, recipe.blocking, scorer, worker, item).run();
  };
}

inline LaunchOptions options_of(const Call& call, const Recipe& recipe, const Context& context) {
  const bool splits = recipe.schedule.outline({}).shared_slots > 0;
  return {.context = context,
          .workers = recipe.workers,
          .kind = recipe.kind(call),
          .samples = std::span(recipe.samples).first(splits ? 2 : 1),
          .source = recipe.source};
}

/// Plans the launch, runs it if `runs`, and returns the size of the workspace.
template <class Storage, class TargetList>
Result<Index> process(const Call& call, const Recipe& recipe, const Scorer& scorer,
                      const Context& context, bool runs) {
  if (recipe.workers == 0) return 0;
  const auto annotate = [&](tilewright::detail::CallFacts& facts) { describe(call, facts); };
  LaunchOptions options = options_of(call, recipe, context);
  options.annotate = annotate;
  const Result<LaunchPlan> plan = tilewright::detail::process_launch<TargetList>(
      recipe.schedule, recipe.tiling, body_of<Storage>(call, recipe, scorer), options, runs);
  TILEWRIGHT_TRY(plan.status());
  return plan->workspace_bytes;
}

}  // namespace tilewright::attention::detail
