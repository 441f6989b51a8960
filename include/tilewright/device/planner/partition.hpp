#pragma once

#include <cmath>
#include <limits>

#include "tilewright/block/blocking.hpp"
#include "tilewright/schedule/schedule.hpp"
#include "tilewright/tile/quantized/byte_rows.hpp"

// Cutting a pipeline's largest block down to suit the workers, and putting the blocks in order.

namespace tilewright::detail {

/// Cuts `extent` as evenly as possible into the fewest pieces of at most `limit`, and returns their
/// size. If there are several, that is a multiple of `granule`.
constexpr Index even_piece(Index extent, Index limit, Index granule) {
  if (extent <= limit) return std::max<Index>(extent, 1);
  const Index largest = std::max(granule, round_down(limit, granule));
  return round_up(ceil_div(extent, ceil_div(extent, largest)), granule);
}

/// A step that cuts a super-block gives A finer scales, which batch-invariant mode cannot allow.
inline bool needs_whole_superblocks(const block::Workload& work) {
  return work.batch_invariant && work.encoding && work.encoding->superblocks;
}

/// Returns what a K step of up to `limit` must be a multiple of. Quantised weights prefer whole
/// runs.
inline Index depth_granule(const block::Workload& work, Index limit) {
  if (needs_whole_superblocks(work)) return formats::superblock_depth;
  if (work.encoding)
    return limit < tile::detail::longest_run ? formats::unit_depth : tile::detail::longest_run;
  if (work.batch_invariant && work.multiplied() == DType::bf16)
    return tile::detail::matrix_unit_depth;
  return limit < 16 ? 4 : 16;
}

inline Index even_depth(const block::Workload& work, Index limit) {
  return even_piece(work.shape.k, limit, depth_granule(work, limit));
}

/// Returns a lower bound on one worker's time for the whole workload, with operands in cache.
inline double least_cycles(const block::Workload& work, const block::Machine& machine) {
  constexpr double bytes_per_cycle = 24;
  const auto [m, n, k] = work.shape;
  const double traffic = real(k) * real(n) * real(element_bytes(work.b.dtype)) +
                         real(m) * real(k) * real(element_bytes(work.a.dtype)) +
                         real(m) * real(n) * bytes_of<f32>;
  return std::max(work.operations() / real(4 * machine.multiply_adds),
                  traffic * real(work.batches * work.products) / bytes_per_cycle);
}

/// Returns the block, no larger than the pipeline's, with which `workers` finish soonest if each
/// takes whole blocks. `work` is the workload as the main loop sees it.
inline GemmShape partition(const block::Workload& work, const block::Machine& machine,
                           const block::Blocking& blocking, Index workers) {
  // Fetching a block's B costs about as much as `fetch_b` more rows, and its A `fetch_a` more
  // columns.
  constexpr double fetch_b = 16;
  constexpr double fetch_a = 6;
  constexpr double narrow_tile_penalty = 1.06;

  const GemmShape largest = blocking.block;
  const Index m = std::max<Index>(work.shape.m, 1);
  const Index n = std::max<Index>(work.shape.n, 1);
  const bool streamed = work.b.storage == block::Storage::panels && !work.encoding;
  const Index granule = streamed ? machine.streamed_width(m) : tile::panel_width;
  const Index wide = round_up(machine.tile_width, granule);
  GemmShape best{even_piece(m, largest.m, machine.row_granule()), even_piece(n, largest.n, wide),
                 even_depth(work, largest.k)};
  if (workers == 1) return best;

  const Index narrow = round_up(wide / 2, granule);
  const Index widest = round_up(best.n, narrow);
  const Index fewest_rows = ceil_div(m, best.m);
  double least = std::numeric_limits<double>::max();
  Index tried = 0;
  for (Index rows = fewest_rows; rows < fewest_rows + workers; ++rows) {
    const Index height = std::min(m, round_up(ceil_div(m, rows), machine.row_granule()));
    if (std::exchange(tried, height) == height) continue;
    const Index sharers =
        blocking.staging == block::Staging::shared_ring ? std::min(rows, workers) : 1;
    for (Index width = widest; width > 0; width -= width > 8 * wide ? 4 * wide : narrow) {
      const Index waves =
          ceil_div(work.batches * ceil_div(m, height) * ceil_div(n, width), workers);
      const double cost = real(waves) * (real(height) + fetch_b / real(sharers)) *
                          (real(width) + fetch_a) * (width % wide == 0 ? 1 : narrow_tile_penalty);
      if (cost < least) {
        least = cost;
        best = {height, std::min(width, n), best.k};
      }
    }
  }
  return best;
}

/// Returns the order in which one wave of blocks reads the fewest distinct bytes, in the direction
/// that rereads the operands least. Workers that share panels go down one column together.
inline RuntimeSwizzle best_swizzle(const block::Workload& work, const block::Blocking& blocking,
                                   const schedule::Grid& grid) {
  if (grid.rows <= 1 || grid.columns <= 1) return {};
  if (blocking.staging == block::Staging::shared_ring) {
    return {1, blocking.transposed ? Bands::rows : Bands::columns};
  }
  const double a = real(blocking.output_block().m * element_bytes(work.a.dtype));
  const double b = real(blocking.output_block().n * element_bytes(work.b.dtype));
  const Index rows = std::clamp<Index>(std::lround(std::sqrt(real(grid.workers) * b / a)), 1,
                                       std::min(grid.rows, grid.workers));
  const Index columns = std::min(ceil_div(grid.workers, rows), grid.columns);
  const double all_a = a * real(grid.rows);
  const double all_b = b * real(grid.columns);
  const bool by_rows = all_a + all_b * real(ceil_div(grid.rows, rows)) <=
                       all_b + all_a * real(ceil_div(grid.columns, columns));
  return by_rows ? RuntimeSwizzle{rows, Bands::rows} : RuntimeSwizzle{columns, Bands::columns};
}

}  // namespace tilewright::detail
