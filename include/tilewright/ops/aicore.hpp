#pragma once

#include "tilewright/aicore/block/tiling.hpp"
#include "tilewright/aicore/device/options.hpp"
#include "tilewright/ops/explain.hpp"

// Products on the model of the Ascend AI Core, for types that are known at run time. They are in
// the library tilewright::aicore. Every time is an estimate.

namespace tilewright::ops::aicore {

using tilewright::aicore::Report;
using tilewright::aicore::Tiling;

/// A product that is only timed. Its arrays are contiguous.
struct Problem {
  GemmShape shape;
  DType dtype = DType::f16;

  /// The default is `dtype`. For i8 it is i32, or f32 with an epilogue.
  std::optional<DType> out_dtype{};

  Index batches = 1;
};

struct Settings {
  std::string_view chip = "atlas-a2";

  /// `block` is the L1 tile, `workers` are the cube cores, and `stages` are L1's.
  Choice choice{};

  tilewright::aicore::Options on_chip{};

  /// Borrowed. The vector cores apply it.
  const epilogue::Program* epilogue = nullptr;
};

/// How a product ran, including the choices that the Settings left open.
struct Run {
  Report report;
  Choice choice;
  Tiling tiling;
};

/// Parses "row", "col", "zN" or "nZ". An error names `source` as the argument.
Result<tilewright::aicore::Format> parse_layout(std::string_view name, std::string_view source);

DType result_type(DType operands, const Settings& settings);

/// Checks and times a product, without doing its arithmetic.
Result<Run> simulate(const Problem& problem, const Settings& settings = {});

/// Also computes out = epilogue(a × b), with shapes as in `ops::matmul`. On an error, nothing has
/// been written.
Result<Run> matmul(const AnyArray& a, const AnyArray& b, const AnyOutput& out,
                   const Settings& settings = {});

/// Explains the plan. Its cycles are the chip's, counted from the launch.
Result<Explanation> explain(const Problem& problem, const Settings& settings = {});

struct Tuned {
  Run best;
  double untuned_microseconds;  ///< With Pingpong and DataParallel, if those were left open.
  bool finished;                ///< False if the time ran out first.
};

/// Searches what the Settings leave open, for about `seconds` or until no single change helps.
/// `progress` is told how much is done, from 0 to 1, and may throw to give up.
Result<Tuned> tune(const Problem& problem, const Settings& settings = {}, double seconds = 5,
                   const std::function<void(double)>& progress = {});

}  // namespace tilewright::ops::aicore
