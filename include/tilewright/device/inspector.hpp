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

  /// Asks the body about any item of the grid.
  FunctionRef<kernel::detail::Tally(const schedule::WorkItem&)> price;
};

/// While one is in force on a thread, it is shown each launch of a tile program on that thread.
struct Inspector {
  std::optional<FunctionRef<Status(const LaunchRecord&)>> observe{};
  bool runs = true;                ///< If not, the launches only plan.
  const Tuning* tuning = nullptr;  ///< In place of each launch's own.

  // What `tuned_choice` found for the launch that is being planned.
  bool is_open = false;  ///< Whether its caller left the choice to it.
  const Tuning::Row* row = nullptr;
};

inline constinit thread_local Inspector* inspector = nullptr;

/// The choice that has been measured for a launch whose caller forces nothing. The sizes of its
/// block are 0 where they are left open. In batch-invariant mode the depth always is, because the
/// bits depend on it.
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
