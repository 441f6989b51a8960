#pragma once

#include "tilewright/aicore/tile/multiply.hpp"

namespace tilewright::aicore {

/// What a pipeline policy means on a chip.
struct Buffering {
  Index l1_stages = 2;
  Index l0a_stages = 2;
  Index l0b_stages = 2;
  Index l0c_stages = 1;

  /// By how many K steps the loads from GM are issued before their multiplies.
  Index preload_stages = 1;

  /// Whether a block's first loads overlap the last multiplies of the one before.
  bool across_blocks = false;

  /// Whether L1 has one stage of A, for all of a block's K, which the next block may use again.
  bool resident_a = false;

  bool unit_flag = true;
  bool shuffle_k = false;

  /// Whether vector cores first copy an operand whose rows are not aligned to rows that are.
  bool padding = false;
};

/// All that a cube core's main loop is told.
struct Tiling {
  DType dtype;
  Buffering buffering;
  GemmShape l1;   ///< An output block, and the depth of one load from GM.
  GemmShape l0;   ///< One multiply.
  Index a_depth;  ///< Of a stage of A in L1.
  bool hf32 = false;

  Index a_stages() const { return buffering.resident_a ? 1 : buffering.l1_stages; }

  /// Of all stages, in the format that takes the most.
  Index l1_bytes() const {
    const auto bytes = [&](Index rows, Index columns) {
      return std::max(bytes_of_tile(Format::zN, dtype, rows, columns),
                      bytes_of_tile(Format::nZ, dtype, rows, columns));
    };
    return a_stages() * bytes(l1.m, a_depth) + buffering.l1_stages * bytes(l1.k, l1.n);
  }
};

/// One pass of a cube core's main loop: a × b, each in GM. They are at most one L1 tile high and
/// wide.
struct Block {
  Tile a;
  Tile b;

  /// Call it once with the sums in L0C, when FIX may read them. It records their way out.
  std::function<void(const Tile&)> write_out;

  /// The K steps before it are to come last, for ShuffleK.
  Index first_step = 0;

  /// A row in GM, with which the sums begin. A loop of your own is given none.
  std::optional<Tile> bias{};
};

}  // namespace tilewright::aicore
