#pragma once

#include "tilewright/aicore/arch/program.hpp"

namespace tilewright::aicore {

/// What only a chip has, for `GemmOptions::on_chip`. In the Choice beside it, `block` is the L1
/// tile, `workers` are the cube cores, and `stages` are L1's.
struct Options {
  Report* report = nullptr;  ///< It gets the times of the run.
  Arithmetic arithmetic = Arithmetic::computed;

  std::optional<GemmShape> l0_tile{};

  /// The formats in which the operands lie in GM, if not as the caller has them. Converting them
  /// takes no time, as a model's weights are converted ahead.
  std::optional<Format> layout_a{};
  std::optional<Format> layout_b{};

  bool hf32 = false;

  // In place of what the pipeline policy says.
  std::optional<bool> unit_flag{};
  std::optional<bool> shuffle_k{};
  std::optional<bool> padding{};
  std::optional<Index> l0a_stages{};
  std::optional<Index> l0b_stages{};
  std::optional<Index> l0c_stages{};
  std::optional<Index> preload_stages{};

  /// In place of the tag's parameters, to see what other ones would give.
  std::optional<Chip> chip{};

  /// Called with the recorded program before it runs, to add to it.
  std::function<void(Program&)> edit{};
};

}  // namespace tilewright::aicore
