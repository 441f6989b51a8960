#pragma once

#include "tilewright/tile/aicore/multiply.hpp"

namespace tilewright::aicore {

/// What a pipeline policy means on a chip.
struct Buffering {
  Index l1_stages = 2;
  Index l0a_stages = 2;
  Index l0b_stages = 2;
  Index l0c_stages = 1;

  /// By how many K steps the loads from GM are issued before their multiplies.
  Index ahead = 1;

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

inline Status check_buffering(const Buffering& buffering) {
  for (const auto& [name, stages] : {std::pair{"L1", buffering.l1_stages},
                                     {"L0A", buffering.l0a_stages},
                                     {"L0B", buffering.l0b_stages},
                                     {"L0C", buffering.l0c_stages}}) {
    if (stages < 1 || stages > Flag::ids)
      return invalid_value(name, " has ", stages, " stages; it must have from 1 to ", Flag::ids);
  }
  if (buffering.ahead >= 0 && buffering.ahead < buffering.l1_stages) return {};
  return invalid_value("there are ", buffering.ahead, " preload stages; there must be from 0 to ",
                       buffering.l1_stages - 1, ", fewer than L1's stages");
}

/// The L1 tile that is usual for the type, cut down until its stages fit. `depth` is that of a
/// resident A, or 0 if that is one step's.
inline GemmShape usual_l1_tile(const Chip& chip, DType dtype, const Buffering& buffering,
                               Index depth) {
  const Index size = element_bytes(dtype);
  const bool keeps_one_step = buffering.resident_a && depth == 0;
  Tiling tiling{dtype,
                buffering,
                keeps_one_step ? GemmShape{256, 128, 1024 / size} : GemmShape{128, 256, 512 / size},
                {},
                0};
  GemmShape& tile = tiling.l1;
  const Index room = chip.capacity(Memory::l1);
  while (tile.n > 32 &&
         buffering.l0c_stages * tile.m * tile.n * bytes_of < f32 >> chip.capacity(Memory::l0c))
    tile.n /= 2;
  while (tile.m > fractal_lines && tile.m * depth * size > room * 7 / 8) tile.m /= 2;
  for (; tile.k > line_bytes; tile.k /= 2) {
    tiling.a_depth = depth > 0 ? depth : tile.k;
    if (tiling.l1_bytes() <= room) break;
  }
  return tile;
}

/// As high and wide as the L1 tile if it can be, and then as deep as fits.
inline GemmShape usual_l0_tile(const Chip& chip, DType dtype, const Buffering& buffering,
                               GemmShape l1) {
  const Index size = element_bytes(dtype);
  const Index a_room = chip.capacity(Memory::l0a) / buffering.l0a_stages / size;
  const Index b_room = chip.capacity(Memory::l0b) / buffering.l0b_stages / size;
  const Index shallowest = std::max(fractal_lines, line_bytes / size);
  const Index m = std::min(l1.m, round_down(a_room / shallowest, fractal_lines));
  const Index n = std::min(l1.n, round_down(b_room / shallowest, fractal_lines));
  Index k = shallowest;
  while (k < l1.k && 2 * k * m <= a_room && 2 * k * n <= b_room) k *= 2;
  return {m, n, std::min(k, l1.k)};
}

}  // namespace detail
}  // namespace tilewright::aicore
