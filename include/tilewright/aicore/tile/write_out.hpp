#pragma once

#include "tilewright/aicore/tile/multiply.hpp"

// These functions move sums out of L0C, on the FIX pipe.

namespace tilewright::aicore {

/// These steps are applied to the sums in this order, before the cast to the target's type.
struct WriteOutOptions {
  f32 scale = 1;
  std::optional<Tile> scales{};  ///< This row of f32 in the fixpipe buffer scales each column.
  bool relu = false;
  bool add = false;  ///< The result is added to what is already in GM.
};

namespace detail {

/// Does a write-out's arithmetic on the host. Unscaled i32 sums stay integers, and so are exact.
inline void compute_write_out(const Tile& sums, const Tile& to, const WriteOutOptions& options) {
  if (sums.dtype == DType::i32 && to.dtype == DType::i32 && options.scale == 1 && !options.scales) {
    std::vector<i32> values = read_tile<i32>(sums);
    const std::vector<i32> existing =
        options.add ? read_tile<i32>(to) : std::vector<i32>(values.size());
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = wrapping_sum(options.relu ? std::max(values[i], 0) : values[i], existing[i]);
    return write_tile(values, to);
  }
  std::vector<f32> values = read_tile<f32>(sums);
  const std::vector<f32> scales =
      options.scales ? read_tile<f32>(*options.scales) : std::vector<f32>{1};
  const std::vector<f32> existing = options.add ? read_tile<f32>(to) : std::vector<f32>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = values[i] * options.scale * scales[i % scales.size()];
    if (options.relu && values[i] < 0) values[i] = 0;
    if (options.add) values[i] += existing[i];
  }
  write_tile(values, to);
}

}  // namespace detail

/// Writes sums from L0C to GM.
inline void write_out(Core& core, const Tile& sums, const Tile& to,
                      const WriteOutOptions& options = {}) {
  if (sums.memory != Memory::l0c || to.memory != Memory::global)
    return core.fail("write_out is from ", name_of(sums.memory), " to ", name_of(to.memory),
                     "; it must be from L0C to GM");
  if (!detail::check_same_shape(core, "L0C→GM", sums, to)) return;
  const Tile scales = options.scales.value_or(Tile{});
  if (options.scales && !detail::check_column_values(core, "the row of scales", scales,
                                                     Memory::fixpipe, DType::f32, sums))
    return;
  const detail::Modifiers modifiers{.relu = options.relu, .scale = options.scale};
  core.issue({"L0C→GM",
              Pipe::fix,
              detail::real(to.bytes()) / core.chip().l0c_to_gm,
              {&sums, &scales},
              {&to},
              options.add,
              1,
              &modifiers},
             [sums, to, options] { detail::compute_write_out(sums, to, options); });
}

/// Writes sums from L0C to UB, on a chip that has that path. The first rows go to one vector core,
/// and any remaining rows go to the other.
inline void write_out(Core& core, const Tile& sums, const std::array<Tile, 2>& halves) {
  const Tile upper = sums.slice({0, halves[0].rows()}, {0, sums.columns()});
  const Tile lower = sums.slice({upper.rows(), sums.rows() - upper.rows()}, {0, sums.columns()});
  if (core.chip().l0c_to_ub == 0)
    return core.fail(core.chip().name,
                     " has no path from L0C to UB; its cube and vector cores meet only in GM");
  if (sums.memory != Memory::l0c || halves[0].memory != Memory::ub ||
      halves[1].memory != Memory::ub)
    return core.fail("a write_out in halves must be from L0C to UB");
  if (!detail::check_same_shape(core, "L0C→UB", upper, halves[0]) ||
      !detail::check_same_shape(core, "L0C→UB", lower, halves[1]))
    return;
  const double bytes = detail::real(halves[0].bytes() + halves[1].bytes());
  // A device writes as many rows to each core, so a lease that has room for one more is touched.
  Tile second = halves[1];
  if (core.is_emitted() && second.lease >= 0 && second.empty() &&
      second.layout.mode<0>().extent > 0)
    second.box_rows = {0, 1};
  core.issue({"L0C→UB",
              Pipe::fix,
              bytes / core.chip().l0c_to_ub,
              {&sums},
              {&halves.front(), &second},
              false,
              1,
              &detail::no_modifiers},
             [upper, lower, halves] {
               copy_tile(upper, halves[0]);
               copy_tile(lower, halves[1]);
             });
}

}  // namespace tilewright::aicore
