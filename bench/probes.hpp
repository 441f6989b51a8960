#pragma once

#include <span>

#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

// The machine's two ceilings, measured on the default executor and instruction set.

namespace tilewright::bench {

/// Runs nothing but the multiply instruction that serves `dtype` operands, `rounds` times over, and
/// returns how many floating-point operations that was.
Result<double> multiply_at_peak(DType dtype, Index rounds);

/// Reads every byte, each thread in `streams` (1, 2, 4 or 8) sequential streams, prefetching
/// `distance` bytes ahead unless that is 0.
Status read_at_peak(std::span<const f32> memory, Index streams, Index distance);

}  // namespace tilewright::bench
