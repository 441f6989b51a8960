#pragma once

#include "tilewright/aicore/arch/program.hpp"

namespace tilewright::aicore {

/// The options that only a chip has, for `on_chip` of GemmOptions and of LaunchOptions. Beside
/// them, `workers` counts cube cores. A Gemm's `block` is the L1 tile, and its `stages` are L1's.
struct Options {
  Report* report = nullptr;  ///< If this is set, it receives the times of the run.
  Arithmetic arithmetic = Arithmetic::computed;

  /// If the arithmetic is skipped, a large kernel's first waves of work stand for the rest.
  bool sample = true;

  std::optional<GemmShape> l0_tile{};
  std::optional<GemmShape> l1_tile{};  ///< For the products of a tile program.

  /// The operands have these formats in GM, instead of the caller's. The conversion is not timed,
  /// because a model's weights are converted in advance.
  std::optional<Format> layout_a{};
  std::optional<Format> layout_b{};

  bool hf32 = false;

  /// For weights of FP8 or MX, it rounds the activations to FP8 too, which doubles the cube's rate.
  bool fp8_activations = false;

  // These override the pipeline policy's values.
  std::optional<bool> unit_flag{};
  std::optional<bool> shuffle_k{};
  std::optional<bool> padding{};
  std::optional<Index> l0a_stages{};
  std::optional<Index> l0b_stages{};
  std::optional<Index> l0c_stages{};

  /// In a tile program, the products by which the cube may run ahead of the vector cores.
  std::optional<Index> preload_stages{};

  /// This overrides the tag's parameters, to show what a different chip would do.
  std::optional<Chip> chip{};

  /// This is called with the recorded program before it runs, and may add to it.
  std::function<void(Program&)> edit{};
};

}  // namespace tilewright::aicore
