#pragma once

#include "tilewright/device/planner/makespan.hpp"
#include "tilewright/device/planner/partition.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"
#include "tilewright/tile/multiply_bf16.hpp"

namespace tilewright::detail {

/// Estimates a product's time in cycles, to rank ways of running it. Its prices are the CPU
/// profile's. It knows nothing of NUMA, or of workers sharing memory's bandwidth.
class CostModel {
 public:
  CostModel(const block::Workload& work, const block::Machine& machine,
            const block::Blocking& blocking)
      : given_(work),
        work_(block::detail::loop_workload(blocking, work)),
        machine_(machine),
        blocking_(blocking),
        prices_(machine.cpu->prices) {}

  double cycles(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid) const {
    return makespan(schedule, grid, prices_,
                    [&](const schedule::WorkItem& item) { return item_cycles(item, grid); });
  }

  /// Estimates the time of one item, from its first fetch to its epilogue.
  double item_cycles(const schedule::WorkItem& item, const schedule::Grid& grid) const {
    const GemmShape size =
        kernel::detail::extent_of(item, given_.shape, blocking_.output_block()).shape();
    const GemmShape shape = blocking_.transposed ? size.transposed() : size;
    const double sums = real(shape.m) * real(shape.n) * work_.products;
    double cycles = prices_.per_item + loop_cycles(shape, item.k_steps.size) * work_.products;
    if (item.slots.size > 0) {
      // Any piece may be the last to arrive, and fetch the others' sums from their cores.
      cycles += prices_.per_split +
                sums * (prices_.per_kept_sum +
                        prices_.per_fetched_sum * real(std::min(item.slots.size, grid.workers)));
    } else if (item.k_steps.size < grid.k_steps) {
      cycles += sums * prices_.per_kept_sum;
    }
    return cycles + (blocking_.transposed && item.k_steps.begin == 0
                         ? sums * prices_.per_transposed_sum
                         : 0);
  }

 private:
  double loop_cycles(GemmShape shape, Index steps) const {
    const bool copies_a = !work_.converts_a() && (work_.encoding || blocking_.copy_a ||
                                                  work_.a.dtype != machine_.operand ||
                                                  work_.a.storage != block::Storage::rows);
    const double multiply =
        multiply_cycles(shape, steps) + prices_.per_step * real(steps) +
        (copies_a ? prices_.per_copy_of_a : prices_.per_read_of_a) * real(shape.m) * real(shape.k);
    const double a = fetch_cycles(work_.a, shape.m, shape.k, work_.shape.m, work_.shape.k, steps);
    const double b =
        fetch_cycles(work_.b.transposed(), shape.n, shape.k, work_.shape.n, work_.shape.k, steps);
    if (blocking_.staging != block::Staging::in_place) {
      const double copy = real(shape.n) * real(shape.k) * per_copy();
      return overlapped(multiply, a) + fetch_and_copy_cycles(b, copy);
    }
    // Only the first rows' pass over B has to fetch it. That fetch overlaps the multiply if B is
    // prefetched or stored by columns, or if there is only one pass.
    const bool even = blocking_.prefetch || shape.m <= machine_.tile_rows ||
                      work_.b.storage == block::Storage::columns;
    return even ? overlapped(multiply, a + b) : overlapped(multiply, a) + b;
  }

  double overlapped(double x, double y) const {
    return std::max(x, y) + prices_.exposed * std::min(x, y);
  }

  /// With loads of whole cache lines, copying overlaps fetching. That has not been measured with a
  /// matrix unit, so there the two are added.
  double fetch_and_copy_cycles(double fetch, double copy) const {
    if (!tile::detail::loads_whole_lines(machine_.lanes) || machine_.has_matrix_unit())
      return fetch + copy;
    const bool transposes = work_.b.storage == block::Storage::columns;
    return transposes && !machine_.cpu->transposes_for_free ? overlapped(fetch, copy)
                                                            : std::max(fetch, copy);
  }

  double per_copy() const {
    if (work_.b.storage == block::Storage::panels) return prices_.per_copy_of_panels;
    if (work_.b.storage == block::Storage::rows) return prices_.per_copy_of_rows;
    return work_.b.storage == block::Storage::columns ? prices_.per_copy_of_columns
                                                      : prices_.per_copy_of_scattered;
  }

  double multiply_cycles(GemmShape shape, Index steps) const {
    const bool unpacked =
        blocking_.staging == block::Staging::in_place && work_.b.storage != block::Storage::panels;
    const double rate = 2 * real(unpacked ? machine_.lanes : machine_.multiply_adds);
    const auto dot_products = [&](Index columns) {
      return real(shape.m) * real(columns) *
             (real(shape.k) + prices_.steps_per_dot_product * real(steps)) *
             prices_.dot_product_slowdown / rate;
    };
    if (unpacked && work_.b.storage == block::Storage::columns) return dot_products(shape.n);
    if (!unpacked && machine_.has_matrix_unit() &&
        (work_.batch_invariant || shape.m >= tile::detail::fewest_matrix_unit_rows)) {
      return real(round_up(shape.m, machine_.matrix_unit_rows / 2)) *
             real(round_up(shape.n, tile::panel_width)) *
             (real(shape.k) + prices_.steps_per_matrix_unit_pass * real(steps)) /
             prices_.matrix_unit_rate;
    }
    const Index tail_columns =
        block::detail::TailColumns(work_, machine_).count(shape.n, blocking_.block.k);
    const Index n = shape.n - tail_columns;
    const double columns =
        real(round_down(n, machine_.tile_width)) + as_whole_columns(n % machine_.tile_width);
    return real(shape.m) * columns * (real(shape.k) + prices_.steps_per_pass * real(steps)) / rate +
           dot_products(tail_columns);
  }

  /// Returns the cost of the `rest` columns past the last whole register tile, in columns of a
  /// whole tile. Too few vectors cannot hide the atom's latency, and only AVX-512's masks are free.
  double as_whole_columns(Index rest) const {
    const Index columns = round_up(rest, machine_.lanes);
    if (!tile::detail::masks_whole_tiles(machine_.lanes) || rest == 0) return 2 * real(columns);
    const double masking = tile::detail::loads_whole_lines(machine_.lanes) ? 1 : 1.1;
    return std::max(machine_.cpu->least_tile_share * real(machine_.tile_width),
                    masking * real(columns));
  }

  /// Estimates the time to fetch `lines` × `depth` of an operand of `all_lines` × `all_depth`.
  /// `form` is oriented as A's is, so B's must be transposed.
  double fetch_cycles(const block::OperandForm& form, Index lines, Index depth, Index all_lines,
                      Index all_depth, Index steps) const {
    const double size = real(element_bytes(form.dtype));
    const double bytes = real(lines) * real(depth) * size;
    const double whole = real(all_lines) * real(all_depth) * size;
    if (whole <= real(machine_.caches.l2_share())) return bytes * prices_.per_byte_in_l2;

    Index runs = 1;
    if (form.storage == block::Storage::rows && blocking_.block.k < all_depth) runs = lines * steps;
    if (form.storage == block::Storage::columns && lines < all_lines) runs = depth;
    const bool in_memory = whole > real(machine_.caches.l3) / 16;
    return (bytes + prices_.bytes_per_run * real(runs)) *
           (in_memory ? prices_.per_byte_in_memory : prices_.per_byte_in_l3);
  }

  const block::Workload& given_;
  block::Workload work_;
  const block::Machine& machine_;
  const block::Blocking& blocking_;
  const arch::Prices& prices_;
};

}  // namespace tilewright::detail
