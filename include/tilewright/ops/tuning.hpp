#pragma once

#include <filesystem>
#include <functional>

#include "tilewright/ops/matmul.hpp"

// Measuring which choice is fastest, and keeping that in a file. docs/planning.md has its format.

namespace tilewright::ops {

/// "row" for a B stored as [K, N], "col" for [N, K], or "packed".
Result<block::Storage> parse_layout(std::string_view name, std::string_view source = "layout_b");

struct Tuned {
  Tuning::Row row;
  double seconds;          ///< The time of one call with the row's choice.
  double untuned_seconds;  ///< The time of one call with the planner's choice.
};

struct TuneOptions {
  Context context{};

  /// The search stops after this long. The final comparison may add half as much again, and always
  /// takes a few calls.
  double seconds = 5;

  /// Called periodically with the fraction done, from 0 to 1. It may throw to cancel.
  std::function<void(double)> progress{};
};

/// Times pipelines, schedules, blocks, swizzles and worker counts on random operands. It keeps the
/// planner's own choice unless another is faster in a second, separate comparison.
Result<Tuned> tune(const ProductKind& kind, const TuneOptions& options = {});

/// Tunes each kind of tile program that a function launches on this thread without forcing a
/// choice. The function is called many times, and must make the same launches each time. The times
/// are those of the whole call, and `options.seconds` is for each kind. The context is the call's
/// own.
Result<std::vector<Tuned>> tune_call(FunctionRef<Status()> call, const TuneOptions& options = {});

/// Adds these rows for this CPU to a file, which need not exist, in place of any for the same
/// products. The file is replaced whole or not at all, also if several processes save at once.
Status save_tuning(const std::filesystem::path& path, std::span<const Tuned> rows);

/// Why `save_tuning` would fail, as far as that can be known before a long search.
Status check_can_save_tuning(const std::filesystem::path& path);

/// Loads the rows for this CPU. Rows for other CPUs are checked too.
Result<Tuning> load_tuning(const std::filesystem::path& path);

/// The tuning that the ready operators use, which may be null. Give it to your own compositions
/// and launches, for them to follow TILEWRIGHT_TUNING too.
Result<const Tuning*> default_tuning();

/// Makes `tuning` the ready operators' default, in place of TILEWRIGHT_TUNING's. Calls in progress
/// may still use the last one, so each is kept until the process ends.
void use_tuning(Tuning tuning);

}  // namespace tilewright::ops
