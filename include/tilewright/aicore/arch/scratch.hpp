#pragma once

#include "tilewright/aicore/arch/fractal.hpp"

namespace tilewright::aicore::detail {

/// The room in UB that a device needs to compute a function of some tiles from single instructions:
/// a mask with a bit for each element, two spare rows of that, and strips of f32. The model
/// computes a function in one step, and only leaves this room free.
struct Scratch {
  static constexpr Index most_strips = 3;

  Index rows;
  Index columns;

  Index pitch() const { return round_up(columns, fractal_lines); }
  Index mask_pitch() const { return round_up(ceil_div(columns, 8), line_bytes); }

  /// Returns the bytes up to the end of some strips.
  Index bytes(Index strips) const {
    return (rows + 2) * mask_pitch() + strips * rows * pitch() * bytes_of<f32>;
  }
};

}  // namespace tilewright::aicore::detail
