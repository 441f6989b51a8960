#pragma once

#include "tilewright/device/planner/planner.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright {

/// What the caller decides in the planner's place, for attention, FFN and MoE. It changes the
/// speed, and the result only by rounding.
struct FusedChoice {
  struct Tile {
    Index rows;   ///< Queries or tokens.
    Index depth;  ///< Keys, or columns of the intermediate.
  };

  std::string_view schedule = "auto";
  std::optional<Tile> tile{};

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};
};

namespace detail {

/// The workers for a call that one would need `cycles` for. A tile's depth must be a multiple of
/// `granule`.
inline Result<int> workers_for(const FusedChoice& choice, Index granule, const Context& context,
                               double cycles) {
  constexpr Index largest = 1 << 14;
  if (const auto& tile = choice.tile;
      tile && (std::min(tile->rows, tile->depth) < 1 ||
               std::max(tile->rows, tile->depth) > largest || tile->depth % granule != 0)) {
    return invalid_value("the tile is ", tile->rows, "x", tile->depth,
                         "; its sizes must be from 1 to ", largest,
                         ", and the second a multiple of ", granule);
  }
  if (choice.workers) {
    TILEWRIGHT_TRY(check_workers(*choice.workers));
    return static_cast<int>(*choice.workers);
  }
  const Result<Executor*> executor = context.resolved_executor();
  TILEWRIGHT_TRY(executor.status());
  return useful_workers(cycles, std::clamp((*executor)->concurrency(), 1, max_threads));
}

/// Whether ragged blocks may be cut along K.
inline Result<bool> may_split(const FusedChoice& choice, const Context& context) {
  const bool invariant = context.resolved_batch_invariant();
  if (choice.schedule == "auto") return !invariant;
  if (choice.schedule == "data_parallel") return false;
  if (choice.schedule == "stream_k")
    return invariant ? Result<bool>(refuse_to_split(choice.schedule)) : true;
  return invalid_value("schedule is '", choice.schedule,
                       "'; it must be one of auto, data_parallel, stream_k");
}

}  // namespace detail
}  // namespace tilewright
