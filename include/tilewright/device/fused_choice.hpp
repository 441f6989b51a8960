#pragma once

#include "tilewright/device/graph.hpp"
#include "tilewright/device/inspector.hpp"
#include "tilewright/runtime/allocation.hpp"

namespace tilewright {

/// What the caller decides in the planner's place, for attention, FFN and MoE. It changes the
/// speed, and the result only by rounding.
struct FusedChoice {
  struct Tile {
    Index rows;   ///< Queries or tokens.
    Index depth;  ///< Keys, or columns of the intermediate.

    friend bool operator==(const Tile&, const Tile&) = default;
  };

  std::string_view schedule = "auto";
  std::optional<Tile> tile{};

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};

  friend bool operator==(const FusedChoice&, const FusedChoice&) = default;
};

namespace detail {

/// Returns a choice that lasts as long as the graph.
inline FusedChoice kept_choice(Graph& graph, FusedChoice choice) {
  choice.schedule = graph.keep(std::string(choice.schedule));
  return choice;
}

/// The decisions that attention, FFN and MoE make before they cut their work into tiles.
struct FusedPlan {
  std::string_view schedule;
  int workers;
  bool forces_workers;  ///< Whether every worker must get work, however little there is.

  // The tile's sizes, where the caller or a tuning has fixed them.
  std::optional<Index> rows;
  std::optional<Index> depth;

  ChoiceSource source;

  /// The schedules that a caller may name for ragged blocks.
  using RaggedSchedules = tilewright::schedule::OneOf<tilewright::schedule::DataParallel<>,
                                                      tilewright::schedule::StreamK<>>;

  /// Resolves the caller's choice, or else a tuned one. `cycles` is the call's time on one worker.
  /// A tile's depth must be a multiple of `granule`.
  static Result<FusedPlan> of(const FusedChoice& given, const LaunchOptions& launch, Isa isa,
                              Index granule, double cycles,
                              Schedules schedules = RaggedSchedules::schedules) {
    constexpr Index largest = 1 << 14;
    if (const auto& tile = given.tile;
        tile && (std::min(tile->rows, tile->depth) < 1 ||
                 std::max(tile->rows, tile->depth) > largest || tile->depth % granule != 0)) {
      return invalid_value("the tile is ", tile->rows, "x", tile->depth,
                           "; its sizes must be from 1 to ", largest,
                           ", and the second a multiple of ", granule);
    }
    const Result<int> threads = launch.context.resolved_threads();
    TILEWRIGHT_TRY(threads.status());
    const FusedChoice::Tile tile = given.tile.value_or(FusedChoice::Tile{0, 0});
    const bool is_open = given == FusedChoice{};
    ChoiceSource source;
    const Choice choice = is_open
                              ? tuned_choice(launch.kind, launch, isa, *threads, schedules, source)
                              : Choice{.schedule = given.schedule,
                                       .block = GemmShape{tile.rows, 0, tile.depth},
                                       .workers = given.workers};
    if (choice.workers) TILEWRIGHT_TRY(check_workers(*choice.workers));
    const auto size = [&](Index own) {
      return own > 0 ? std::optional(std::min(own, largest)) : std::nullopt;
    };
    return FusedPlan{
        choice.schedule,
        choice.workers ? static_cast<int>(*choice.workers) : useful_workers(cycles, *threads),
        given.workers.has_value(),
        size(choice.block->m),
        size(round_up(choice.block->k, granule)),
        source};
  }

  /// Whether ragged blocks may be cut anywhere along their depth.
  Result<bool> may_split(const Context& context) const {
    const bool invariant = context.resolved_batch_invariant();
    if (schedule == "auto") return !invariant;
    if (schedule == "data_parallel") return false;
    if (schedule == "stream_k") return invariant ? Result<bool>(refuse_to_split(schedule)) : true;
    return invalid_value("schedule is '", schedule,
                         "'; it must be one of auto, data_parallel, stream_k");
  }
};

}  // namespace detail
}  // namespace tilewright
