#pragma once

#include "tilewright/device/launch_options.hpp"
#include "tilewright/device/planner/planner.hpp"
#include "tilewright/kernel/worker_memory.hpp"

// How a launch finds its tuned choice, and how `explain_call` and `tune_call` see the launches that
// a function makes.

namespace tilewright::detail {

/// A launch that has been planned. Everything is borrowed.
struct LaunchRecord {
  ProgramKind kind;
  const Context& context;
  Isa isa;
  ChoiceSource source;
  const LaunchPlan& plan;
  const schedule::Grid& grid;
  const schedule::detail::AnySchedule& schedule;

  /// If the launch had several schedules, those that suit the body, with their modelled cycles.
  std::span<const std::pair<std::string_view, double>> rivals;

  /// Returns the body's cost for any item of the grid.
  FunctionRef<kernel::detail::Tally(const schedule::WorkItem&)> price;
};

/// Observes each launch of a tile program on the thread where it is installed.
struct Inspector {
  std::optional<FunctionRef<Status(const LaunchRecord&)>> observe{};
  bool runs = true;                ///< If false, launches are planned but not run.
  const Tuning* tuning = nullptr;  ///< If set, it overrides each launch's own tuning.
};

inline constinit thread_local const Inspector* inspector = nullptr;

inline bool is_only_inspected() { return inspector != nullptr && !inspector->runs; }

/// Returns the tuned choice for a launch whose caller forces nothing. A size of 0 in its block is
/// left open. In batch-invariant mode the depth is always open, because the bits depend on it.
/// A row may have been measured for another composition, so its schedule counts only if it is among
/// `schedules`.
inline Choice tuned_choice(const ProgramKind& kind, const LaunchOptions& options, Isa isa,
                           int threads, Schedules schedules, ChoiceSource& source) {
  const Tuning* const tuning =
      inspector != nullptr && inspector->tuning != nullptr ? inspector->tuning : options.tuning;
  const bool invariant = options.context.resolved_batch_invariant();
  source = {true, tuning == nullptr ? nullptr
                                    : tuning->find(kind, isa, threads, invariant,
                                                   options.context.resolved_fast_math())};
  Choice choice = source.row != nullptr ? source.row->choice : Choice{};
  choice.block = choice.block.value_or(GemmShape{});
  if (invariant) choice.block->k = 0;
  const auto is_named = [&](const auto& schedule) { return schedule.name() == choice.schedule; };
  if (invariant || std::none_of(schedules.begin(), schedules.end(), is_named))
    choice.schedule = "auto";
  return choice;
}

}  // namespace tilewright::detail
