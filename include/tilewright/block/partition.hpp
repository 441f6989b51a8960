#pragma once

#include <limits>

#include "tilewright/block/blocking.hpp"

// The arithmetic that pipeline policies share.

namespace tilewright::pipeline::detail {

using block::Machine;
using block::Workload;

/// The size of the fewest, most equal pieces of `extent`, in multiples of `granule`, that do not
/// exceed `limit`.
constexpr Index even_piece(Index extent, Index limit, Index granule) {
  if (extent <= limit) return std::max<Index>(extent, 1);
  const Index largest = std::max(granule, round_down(limit, granule));
  return round_up(ceil_div(extent, ceil_div(extent, largest)), granule);
}

/// The size of the packed panel that a worker sweeps. A narrow register tile reads it slowly enough
/// to be fed from L3; a wide one needs it in L2.
inline Index panel_elements(const Machine& machine) {
  const Index l2 = machine.caches.l2_share();
  const Index l3_share = machine.caches.l3 / (4 * Index{machine.threads});
  const bool narrow = machine.tile_width <= tile::panel_width;
  return (narrow ? std::clamp(l3_share, l2 / 2, 4 * l2) : l2 / 2) / element_bytes(machine.operand);
}

/// Whether B or the output is so large that it will have to come from afar.
inline bool outgrows_l2(const Workload& work, const Machine& machine) {
  const auto [m, n, k] = work.shape;
  const Index limit = machine.caches.l2_share() / std::max<Index>(work.batches, 1);
  return n * k * element_bytes(work.b.dtype) > limit || m * n * bytes_of<f32> > limit;
}

/// Enough rows that packing B is about 1% of a block's time.
inline constexpr Index most_block_rows = 1056;

inline constexpr Index cycles_worth_a_worker = 6000;

/// As many workers as each have enough to do to repay handing it over.
inline int useful_workers(const Workload& work, const Machine& machine) {
  constexpr double bytes_a_cycle = 24;
  const auto [m, n, k] = work.shape;
  const auto real = [](Index value) { return static_cast<double>(value); };
  const double arithmetic = real(m) * real(n) * real(k) / real(2 * machine.multiply_adds);
  const double traffic =
      (real(k) * real(n) * real(element_bytes(work.b.dtype)) +
       real(m) * real(k) * real(element_bytes(work.a.dtype)) + real(m) * real(n) * 4) /
      bytes_a_cycle;
  const double cycles = std::max(arithmetic, traffic) * real(work.batches * work.products);
  return static_cast<int>(std::clamp(cycles / cycles_worth_a_worker, 1.0, real(machine.threads)));
}

/// The block, no larger than `largest`, with which `workers` finish soonest.
inline GemmShape partition(const Workload& work, const Machine& machine, int workers,
                           GemmShape largest) {
  // Fetching a block's share of B costs about as much as this many more rows, and of A, columns.
  constexpr double fetch_b = 16;
  constexpr double fetch_a = 6;
  constexpr double narrow_tile_penalty = 1.06;

  const Index m = std::max<Index>(work.shape.m, 1);
  const Index n = std::max<Index>(work.shape.n, 1);
  const Index wide = round_up(machine.tile_width, tile::panel_width);
  GemmShape best{even_piece(m, largest.m, machine.tile_rows), even_piece(n, largest.n, wide),
                 even_piece(work.shape.k, largest.k, largest.k < 16 ? 4 : 16)};
  if (workers == 1) return best;

  const Index narrow = round_up(wide / 2, tile::panel_width);
  const Index widest = round_up(best.n, narrow);
  const Index fewest_rows = ceil_div(m, best.m);
  double least = std::numeric_limits<double>::max();
  for (Index rows = fewest_rows; rows < fewest_rows + workers; ++rows) {
    const Index height = std::min(m, round_up(ceil_div(m, rows), machine.tile_rows));
    for (Index width = widest; width > 0; width -= width > 8 * wide ? 4 * wide : narrow) {
      const Index waves =
          ceil_div(work.batches * ceil_div(m, height) * ceil_div(n, width), workers);
      const double cost = static_cast<double>(waves) * (static_cast<double>(height) + fetch_b) *
                          (static_cast<double>(width) + fetch_a) *
                          (width % wide == 0 ? 1 : narrow_tile_penalty);
      if (cost < least) {
        least = cost;
        best = {height, std::min(width, n), best.k};
      }
    }
  }
  return best;
}

}  // namespace tilewright::pipeline::detail
