#pragma once

#include "tilewright/aicore/tile/multiply.hpp"

// How sums leave L0C, on the pipe FIX.

namespace tilewright::aicore {

/// What happens to the sums before they are cast to the target's type, in this order.
struct WriteOutOptions {
  f32 scale = 1;
  std::optional<Tile> scales{};  ///< For each column: a row of f32 in the fixpipe buffer.
  bool relu = false;
  bool add = false;  ///< To what is in GM.
};

namespace detail {

inline void compute_write_out(const Tile& sums, const Tile& to, const WriteOutOptions& way) {
  if (sums.dtype == DType::i32 && to.dtype == DType::i32 && way.scale == 1 && !way.scales) {
    std::vector<i32> values = read_tile<i32>(sums);
    const std::vector<i32> there = way.add ? read_tile<i32>(to) : std::vector<i32>(values.size());
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = wrapping_sum(way.relu ? std::max(values[i], 0) : values[i], there[i]);
    return write_tile(values, to);
  }
  std::vector<f32> values = read_tile<f32>(sums);
  const std::vector<f32> scales = way.scales ? read_tile<f32>(*way.scales) : std::vector<f32>{1};
  const std::vector<f32> there = way.add ? read_tile<f32>(to) : std::vector<f32>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = values[i] * way.scale * scales[i % scales.size()];
    if (way.relu && values[i] < 0) values[i] = 0;
    if (way.add) values[i] += there[i];
  }
  write_tile(values, to);
}

}  // namespace detail

/// L0C→GM.
inline void write_out(Core& core, const Tile& sums, const Tile& to,
                      const WriteOutOptions& way = {}) {
  if (sums.memory != Memory::l0c || to.memory != Memory::global)
    return core.fail("write_out is from ", name_of(sums.memory), " to ", name_of(to.memory),
                     "; it must be from L0C to GM");
  if (!detail::have_one_shape(core, "L0C→GM", sums, to)) return;
  const Tile scales = way.scales.value_or(Tile{});
  if (way.scales && !detail::check_column_values(core, "the row of scales", scales, Memory::fixpipe,
                                                 DType::f32, sums))
    return;
  core.issue({"L0C→GM",
              Pipe::fix,
              detail::real(to.bytes()) / core.chip().l0c_to_gm,
              {&sums, &scales},
              {&to},
              way.add},
             [sums, to, way] { detail::compute_write_out(sums, to, way); });
}

/// L0C→UB, on a chip that has the path: the first rows to one vector core, and the rest, if there
/// are any, to the other.
inline void write_out(Core& core, const Tile& sums, const std::array<Tile, 2>& halves) {
  const Tile upper = sums.slice({0, halves[0].rows()}, {0, sums.columns()});
  const Tile lower = sums.slice({upper.rows(), sums.rows() - upper.rows()}, {0, sums.columns()});
  if (core.chip().l0c_to_ub == 0)
    return core.fail(core.chip().name,
                     " has no path from L0C to UB; its cube and vector cores meet only in GM");
  if (sums.memory != Memory::l0c || halves[0].memory != Memory::ub ||
      halves[1].memory != Memory::ub)
    return core.fail("a write_out in halves must be from L0C to UB");
  if (!detail::have_one_shape(core, "L0C→UB", upper, halves[0]) ||
      !detail::have_one_shape(core, "L0C→UB", lower, halves[1]))
    return;
  const double bytes = detail::real(halves[0].bytes() + halves[1].bytes());
  core.issue({"L0C→UB",
              Pipe::fix,
              bytes / core.chip().l0c_to_ub,
              {&sums},
              {&halves.front(), &halves.back()}},
             [upper, lower, halves] {
               copy_tile(upper, halves[0]);
               copy_tile(lower, halves[1]);
             });
}

}  // namespace tilewright::aicore
