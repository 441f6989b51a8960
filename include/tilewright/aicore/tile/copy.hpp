#pragma once

#include "tilewright/aicore/arch/core.hpp"

// These functions copy between a chip's memories. Each records one operation.

namespace tilewright::aicore {

/// Returns the format in which L1 holds a tile whose format in GM is `source`.
constexpr Format l1_format(Format source) {
  return runs_along_rows(source) ? Format::zN : Format::nZ;
}

namespace detail {

/// `copy_by_rows` is faster than `copy` for up to this many rows.
inline constexpr Index most_rows_by_rows = 7;

/// A pair of memories between which a pipe can copy.
struct Path {
  Memory from;
  Memory to;
  const char* name;
  Pipe pipe;
  double Chip::*rate;
};

inline constexpr std::array<Path, 9> paths{{
    {Memory::global, Memory::l1, "GM→L1", Pipe::mte2, &Chip::gm_to_l1},
    {Memory::l1, Memory::l0a, "L1→L0A", Pipe::mte1, &Chip::l1_to_l0a},
    {Memory::l1, Memory::l0b, "L1→L0B", Pipe::mte1, &Chip::l1_to_l0b},
    {Memory::l1, Memory::bias, "L1→bias", Pipe::mte1, &Chip::l1_to_l0b},
    {Memory::l1, Memory::fixpipe, "L1→fixpipe", Pipe::fix, &Chip::l0c_to_gm},
    {Memory::global, Memory::ub, "GM→UB", Pipe::mte2, &Chip::gm_to_ub},
    {Memory::ub, Memory::global, "UB→GM", Pipe::mte3, &Chip::ub_to_gm},
    {Memory::ub, Memory::l1, "UB→L1", Pipe::mte3, &Chip::ub_to_l1},
    {Memory::ub, Memory::ub, "UB→UB", Pipe::vector, &Chip::vector_width},
}};

/// Like the other checks on tiles, this records an error in the core if it returns false.
inline bool check_same_shape(Core& core, std::string_view operation, const Tile& x, const Tile& y) {
  if (x.rows() == y.rows() && x.columns() == y.columns()) return true;
  core.fail(operation, " has tiles of ", x.rows(), "x", x.columns(), " and ", y.rows(), "x",
            y.columns(), "; they must have one shape");
  return false;
}

/// Returns a tile's size, including the padding of its fractals.
inline double padded_bytes(const Tile& tile) {
  return real(bytes_of_tile(tile.format, tile.dtype, tile.rows(), tile.columns()));
}

/// Records a copy that takes as long as `bytes` do, which may be more than the tile holds.
inline void copy_along(Core& core, const Path& path, const Tile& from, const Tile& to, double bytes,
                       bool adds = false) {
  if (!check_same_shape(core, path.name, from, to)) return;
  const bool casts =
      path.pipe == Pipe::vector || to.memory == Memory::bias || to.memory == Memory::fixpipe;
  if (from.dtype != to.dtype && !casts)
    return core.fail(path.name, " is from ", name_of(from.dtype), " to ", name_of(to.dtype),
                     "; it cannot cast");
  core.issue({path.name,
              path.pipe,
              bytes / (core.chip().*path.rate),
              {&from},
              {&to},
              adds,
              bytes / std::max(real(from.bytes()), 1.0),
              &no_modifiers},
             [from, to, adds] {
               if (!adds) return copy_tile(from, to);
               std::vector<f32> sums = read_tile<f32>(to);
               std::ranges::transform(sums, read_tile<f32>(from), sums.begin(), std::plus());
               write_tile(sums, to);
             });
}

}  // namespace detail

/// Copies whole fractals into the format of `to`, on the pipe that joins the two memories. A copy
/// within UB may also cast. To copy from L0C, use `write_out`.
inline void copy(Core& core, const Tile& from, const Tile& to) {
  for (const detail::Path& path : detail::paths) {
    if (path.from != from.memory || path.to != to.memory || core.chip().*path.rate == 0) continue;
    return detail::copy_along(core, path, from, to,
                              std::max(detail::padded_bytes(to), detail::real(from.bytes())));
  }
  core.fail("no copy goes from ", name_of(from.memory), " to ", name_of(to.memory));
}

/// Adds a tile in UB to one in GM, which other cores may do at the same time.
inline void add_out(Core& core, const Tile& from, const Tile& to) {
  if (from.memory != Memory::ub || to.memory != Memory::global)
    return core.fail("add_out goes only from UB to GM");
  detail::copy_along(core, {from.memory, to.memory, "add UB→GM", Pipe::mte3, &Chip::ub_to_gm}, from,
                     to, detail::real(from.bytes()), true);
}

/// Copies from rows in GM to zN in L1. It moves no padding, but runs at half the speed of `copy`.
inline void copy_by_rows(Core& core, const Tile& from, const Tile& to) {
  if (from.memory != Memory::global || from.format != Format::row || to.memory != Memory::l1 ||
      to.format != Format::zN)
    return core.fail("copy_by_rows goes only from rows in GM to zN in L1");
  detail::Path path = detail::paths.front();
  path.name = "GM→L1 by rows";
  detail::copy_along(core, path, from, to, 2 * detail::real(from.bytes()));
}

}  // namespace tilewright::aicore
