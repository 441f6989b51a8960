#pragma once

#include "tilewright/aicore/block/tiling.hpp"
#include "tilewright/aicore/launch/options.hpp"
#include "tilewright/ops/explain.hpp"

// Products on the model of the Ascend AI Core, for types that are known at run time. They are in
// the library tilewright::aicore, as are aicore_fused.hpp and aicore_dist.hpp. Every time is an
// estimate.

namespace tilewright::ops::aicore {

using tilewright::aicore::Report;
using tilewright::aicore::Tiling;

/// The types of an operator that is only timed.
struct Types {
  /// That of the activations. With weights of FP8 or MX it may be an 8-bit float, and with those of
  /// MX u8, which stands for MXFP4.
  DType dtype = DType::f16;

  /// The default is `dtype`, or f16 if that is not a float.
  std::optional<DType> out_dtype{};

  /// By default they have the type of the activations. Otherwise "int8" or "fp8_e4m3", with a scale
  /// for each channel; "int4", with one for each 128 weights; or "q8_0", "q4_0", "mxfp8" or
  /// "mxfp4".
  std::string_view weights{};
  ActivationFormat activations = ActivationFormat::automatic;
};

/// A product that is only timed. Its arrays are contiguous.
struct Problem {
  GemmShape shape;
  DType dtype = DType::f16;

  /// The default is `dtype`. For i8 it is i32, or f32 with an epilogue. With `weights`, it is as in
  /// Types.
  std::optional<DType> out_dtype{};

  Index batches = 1;

  std::string_view weights{};  ///< This and `activations` are as in Types.
  ActivationFormat activations = ActivationFormat::automatic;
};

/// How the vector cores move rows between cards.
struct Communication {
  /// The most rows that one rank sends another between two barriers.
  std::optional<Index> interval{};

  /// How many vector cores of a card take part. By default, all.
  std::optional<Index> cores{};

  /// The order in which they take the chunks of rows, which are its rows, and the peers, which are
  /// its columns. By default neighbouring cores take different peers.
  std::optional<RuntimeSwizzle> swizzle{};

  /// Whether an operator that is only timed sends its results as f32, and not in the output's type.
  /// One that computes always does, as the CPU's do by default.
  bool exact = false;
};

struct Settings {
  std::string_view chip = "atlas-a2";

  /// `block` is the L1 tile, `workers` are the cube cores, and `stages` are L1's.
  Choice choice{};

  tilewright::aicore::Options on_chip{};

  /// Borrowed. The vector cores apply it.
  const epilogue::Program* epilogue = nullptr;

  Communication communication{};

  /// Whether a distributed operator's products and transfers are also timed alone, for `hidden`.
  bool measures_hidden = true;
};

/// How an operator ran, including the choices that the Settings left open.
struct Run {
  Report report{};
  Choice choice{};
  Tiling tiling{};  ///< A fused operator has only its `shuffle_k`.

  // Only a distributed operator has these.
  std::optional<Communication> communication{};

  /// The share of the transfers' own time that the products hid.
  std::optional<double> hidden{};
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
