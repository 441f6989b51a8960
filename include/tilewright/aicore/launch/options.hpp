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

  /// A plain product's last wave of blocks is cut along M and N, so that no core is idle in it.
  bool split_tail = false;

  /// A plain product's sums pass through the vector cores, even if FIX could write them out.
  bool through_ub = false;

  /// For weights of FP8 or MX, it rounds the activations to FP8 too, which doubles the cube's rate.
  bool fp8_activations = false;

  // These override the pipeline policy's values.
  std::optional<bool> unit_flag{};
  std::optional<bool> shuffle_k{};
  std::optional<bool> padding{};
  std::optional<bool>
      across_blocks{};  ///< Whether a block's loads overlap the last one's multiplies.
  std::optional<Index> l0a_stages{};
  std::optional<Index> l0b_stages{};
  std::optional<Index> l0c_stages{};

  /// ResidentA has room for this much of K, and not just for the product's.
  std::optional<Index> resident_depth{};

  /// In a tile program, the products by which the cube may run ahead of the vector cores.
  std::optional<Index> preload_stages{};

  /// This overrides the tag's parameters, to show what a different chip would do.
  std::optional<Chip> chip{};

  /// This is called with the recorded program before it runs, and may add to it.
  std::function<void(Program&)> edit{};

  /// Errors and emitted code call a tile program's arrays by these names.
  std::vector<std::pair<std::string, AnyArray>> names{};

  Transcript* transcript = nullptr;  ///< `emit` sets this, to receive the program.

  bool samples() const {
    return sample && arithmetic == Arithmetic::skipped && transcript == nullptr;
  }
};

}  // namespace tilewright::aicore
