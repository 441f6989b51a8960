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
  const LaunchPlan& plan;
  const schedule::Grid& grid;
  const schedule::detail::AnySchedule& schedule;
  Schedules candidates;
  const arch::Prices& prices;

  /// Returns the body's cost for any item of the grid.
  FunctionRef<kernel::detail::Tally(const schedule::WorkItem&)> price;
};

/// Observes each launch of a tile program on the thread where it is installed.
struct Inspector {
  std::optional<FunctionRef<Status(const LaunchRecord&)>> observe{};
  bool runs = true;                ///< If false, launches are planned but not run.
  const Tuning* tuning = nullptr;  ///< If set, it overrides each launch's own tuning.

  // What `tuned_choice` found for the launch that is being planned.
  bool is_open = false;  ///< Whether the launch's caller forced no choice.
  const Tuning::Row* row = nullptr;
};

inline constinit thread_local Inspector* inspector = nullptr;

/// Returns the tuned choice for a launch whose caller forces nothing. A size of 0 in its block is
/// left open. In batch-invariant mode the depth is always open, because the bits depend on it.
inline Choice tuned_choice(const ProgramKind& kind, const Tuning* tuning, const Context& context,
                           Isa isa, int threads) {
  if (inspector != nullptr && inspector->tuning != nullptr) tuning = inspector->tuning;
  const bool invariant = context.resolved_batch_invariant();
  const Tuning::Row* const row =
      tuning != nullptr ? tuning->find(kind, isa, threads, invariant, context.resolved_fast_math())
                        : nullptr;
  if (inspector != nullptr) {
    inspector->is_open = true;
    inspector->row = row;
  }
  Choice choice = row != nullptr ? row->choice : Choice{};
  choice.block = choice.block.value_or(GemmShape{});
  if (invariant) choice.block->k = 0;
  return choice;
}

}  // namespace tilewright::detail
