#pragma once

#include <span>

#include "tilewright/arch/isa.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

// The machine's two ceilings, measured on the default executor.

namespace tilewright::bench {

/// Runs nothing but the multiply instruction that serves `dtype` operands, `rounds` times over, and
/// returns how many operations that was. For i8 it is the fastest that any format of weights has.
/// `cap` is in place of TILEWRIGHT_ISA.
Result<double> multiply_at_peak(DType dtype, Index rounds, Isa cap);

/// Reads every byte `passes` times, each thread in `streams` (1, 2, 4 or 8) sequential streams,
/// prefetching `distance` bytes ahead unless that is 0.
Status read_at_peak(std::span<const f32> memory, Index streams, Index distance, Index passes);

}  // namespace tilewright::bench
