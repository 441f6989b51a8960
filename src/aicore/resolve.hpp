#pragma once

#include "tilewright/ops/aicore_fused.hpp"

namespace tilewright::ops::aicore::detail {

/// Plans a product, and returns how it would run, with an empty report.
Result<Run> resolve(const Problem& problem, const Settings& settings);

/// Returns whether attention with this many rows for each key head is bound by reading the keys.
constexpr bool is_decoding(Index rows) { return rows < 64; }

/// Simulates attention with the tile and the schedule of `choice`, and fills in those that it
/// leaves open.
Result<Run> simulate(const AttentionProblem& problem, const Settings& settings,
                     FusedChoice& choice);

}  // namespace tilewright::ops::aicore::detail
