#pragma once

#include "tilewright/aicore/arch/program.hpp"

namespace tilewright::aicore {

/// The options that only a chip has, for `GemmOptions::on_chip`. In the accompanying Choice,
/// `block` is the L1 tile, `workers` counts cube cores, and `stages` counts L1's stages.
struct Options {
  Report* report = nullptr;  ///< If this is set, it receives the times of the run.
  Arithmetic arithmetic = Arithmetic::computed;

  std::optional<GemmShape> l0_tile{};

  /// The operands have these formats in GM, instead of the caller's. The conversion is not timed,
  /// because a model's weights are converted in advance.
  std::optional<Format> layout_a{};
  std::optional<Format> layout_b{};

  bool hf32 = false;

  // These override the pipeline policy's values.
  std::optional<bool> unit_flag{};
  std::optional<bool> shuffle_k{};
  std::optional<bool> padding{};
  std::optional<Index> l0a_stages{};
  std::optional<Index> l0b_stages{};
  std::optional<Index> l0c_stages{};
  std::optional<Index> preload_stages{};

  /// This overrides the tag's parameters, to show what a different chip would do.
  std::optional<Chip> chip{};

  /// This is called with the recorded program before it runs, and may add to it.
  std::function<void(Program&)> edit{};
};

}  // namespace tilewright::aicore
