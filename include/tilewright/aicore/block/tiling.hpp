#pragma once

#include "tilewright/aicore/tile/multiply.hpp"

namespace tilewright::aicore {

/// How a pipeline policy uses a chip's buffers.
struct Buffering {
  Index l1_stages = 2;
  Index l0a_stages = 2;
  Index l0b_stages = 2;
  Index l0c_stages = 1;

  /// Loads from GM are issued this many K steps before their multiplies.
  Index preload_stages = 1;

  /// If this is true, a block's first loads overlap the previous block's last multiplies.
  bool across_blocks = false;

  /// If this is true, L1 has one stage of A that holds all of a block's K, and the next block may
  /// reuse it.
  bool resident_a = false;

  bool unit_flag = true;
  bool shuffle_k = false;

  /// If this is true, the vector cores first copy an operand with unaligned rows to aligned rows.
  bool padding = false;
};

/// The parameters of a cube core's main loop.
struct Tiling {
  DType dtype;
  Buffering buffering;
  GemmShape l1;   ///< This is an output block's size, and the depth of one load from GM.
  GemmShape l0;   ///< This is the size of one multiply.
  Index a_depth;  ///< A stage of A in L1 is this deep.
  bool hf32 = false;

  Index a_stages() const { return buffering.resident_a ? 1 : buffering.l1_stages; }

  /// Returns the size of all stages in L1, in whichever format needs more padding.
  Index l1_bytes() const {
    const auto bytes = [&](Index rows, Index columns) {
      return std::max(bytes_of_tile(Format::zN, dtype, rows, columns),
                      bytes_of_tile(Format::nZ, dtype, rows, columns));
    };
    return a_stages() * bytes(l1.m, a_depth) + buffering.l1_stages * bytes(l1.k, l1.n);
  }
};

/// One product a × b for a cube core's main loop. Both tiles are in GM, and the result is at most
/// one L1 tile high and wide.
struct Block {
  Tile a;
  Tile b;

  /// Call this once, when the sums are in L0C and FIX may read them. It records their write-out.
  std::function<void(const Tile&)> write_out;

  /// The loop starts at this K step and wraps around, for ShuffleK.
  Index first_step = 0;

  /// The sums start from this row in GM. A user's own loop is never given a bias.
  std::optional<Tile> bias{};
};

namespace detail {

inline std::string shape_text(GemmShape shape) {
  return std::to_string(shape.m) + "x" + std::to_string(shape.n) + "x" + std::to_string(shape.k);
}

inline Status check_tile(std::string_view name, GemmShape tile, DType dtype) {
  constexpr Index largest = 1 << 16;
  const Index depth = std::max(fractal_lines, line_bytes / element_bytes(dtype));
  if (std::min({tile.m, tile.n, tile.k}) < 1 || std::max({tile.m, tile.n, tile.k}) > largest)
    return invalid_value(name, " is ", shape_text(tile), "; its sizes must be from ", fractal_lines,
                         " to ", largest);
  if (tile.m % fractal_lines == 0 && tile.n % fractal_lines == 0 && tile.k % depth == 0) return {};
  return invalid_value(name, " is ", shape_text(tile),
                       "; it must be whole fractals: m and n multiples of ", fractal_lines,
                       ", and k of ", depth);
}

}  // namespace detail
}  // namespace tilewright::aicore
