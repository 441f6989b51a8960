#pragma once

#include "tilewright/device/planner/partition.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"

namespace tilewright::detail {

/// Estimates a product's time in cycles, to rank ways of running it. The constants are rounded
/// measurements of an AVX2 core; it knows nothing of NUMA, or of workers sharing memory's
/// bandwidth.
class CostModel {
 public:
  CostModel(const block::Workload& work, const block::Machine& machine,
            const block::Blocking& blocking)
      : given_(work), work_(blocking.seen(work)), machine_(machine), blocking_(blocking) {}

  /// Until the last worker is done, if they take the shares in turn. Of many workers or many waves,
  /// it looks at a sample.
  double cycles(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid) const {
    constexpr Index sampled_workers = 12;
    constexpr Index sampled_waves = 6;
    const Index shares = schedule.outline(grid).shares;
    const Index workers = std::min(grid.workers, shares);
    double longest = 0;
    for (Index sample = 0; sample < std::min(workers, sampled_workers); ++sample) {
      const Index worker = even_part(workers, std::min(workers, sampled_workers), sample).begin;
      const Index waves = ceil_div(shares - worker, grid.workers);
      // The last waves are where schedules differ. The first stands for all that are left out.
      const Index skipped = std::max<Index>(waves - sampled_waves, 0);
      double own = 0;
      for (Index wave = 0; wave < waves; wave += wave == 0 ? skipped + 1 : 1) {
        own += share_cycles(schedule, grid, wave * grid.workers + worker) *
               real(wave == 0 ? skipped + 1 : 1);
      }
      longest = std::max(longest, own);
    }
    return longest + (workers > 1 ? handover : 0);
  }

  /// One item, from its first fetch to its epilogue.
  double item_cycles(const schedule::WorkItem& item, Index k_steps) const {
    const GemmShape size =
        kernel::detail::extent_of(item, given_.shape, blocking_.output_block()).shape();
    const GemmShape shape = blocking_.transposed ? size.transposed() : size;
    const double sums = real(shape.m) * real(shape.n) * work_.products;
    double cycles = per_item + loop_cycles(shape, item.k_steps.size) * work_.products;
    if (item.slots.size > 0) {
      // Any piece may be the last to arrive, and fetch the others' sums from their cores.
      cycles += per_split + sums * (per_kept_sum + per_fetched_sum * real(item.slots.size));
    } else if (item.k_steps.size < k_steps) {
      cycles += sums * per_kept_sum;
    }
    return cycles + (blocking_.transposed && item.k_steps.begin == 0 ? sums * per_turned_sum : 0);
  }

 private:
  static constexpr double handover = 2000;
  static constexpr double per_item = 200;
  static constexpr double per_split = 1000;
  static constexpr double per_step = 150;
  static constexpr double per_kept_sum = 0.2;
  static constexpr double per_fetched_sum = 0.4;
  static constexpr double per_turned_sum = 1;

  /// The first item stands for those after the first few.
  double share_cycles(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid,
                      Index share) const {
    constexpr Index sampled_items = 2;
    double cycles = 0;
    Index count = 0;
    for (; count < sampled_items; ++count) {
      const auto item = schedule.item(grid, share, count);
      if (!item) return cycles;
      cycles += item_cycles(*item, grid.k_steps);
    }
    Index beyond = count;
    while (schedule.item(grid, share, beyond)) beyond *= 2;
    while (count < beyond) {
      const Index middle = (count + beyond) / 2;
      schedule.item(grid, share, middle) ? count = middle + 1 : beyond = middle;
    }
    return cycles * real(count) / sampled_items;
  }

  double loop_cycles(GemmShape shape, Index steps) const {
    const double multiply = multiply_cycles(shape, steps) + per_step * real(steps);
    const double a = fetch_cycles(work_.a, shape.m, shape.k, work_.shape.m, work_.shape.k, steps);
    const double b =
        fetch_cycles(work_.b.transposed(), shape.n, shape.k, work_.shape.n, work_.shape.k, steps);
    // What the multiply reads in place is mostly hidden behind it. A copy is not.
    const bool staged = blocking_.staging != block::Staging::in_place;
    const double streamed = staged ? a : a + b;
    const double copies = staged ? b + real(shape.n) * real(shape.k) * copy_cycles() : 0;
    return std::max(multiply, streamed) + 0.3 * std::min(multiply, streamed) + copies;
  }

  /// For each element of B.
  double copy_cycles() const {
    const block::Storage storage = work_.b.storage;
    return storage == block::Storage::rows ? 0.25 : storage == block::Storage::columns ? 0.5 : 2;
  }

  double multiply_cycles(GemmShape shape, Index steps) const {
    const bool unpacked =
        blocking_.staging == block::Staging::in_place && work_.b.storage != block::Storage::panels;
    const double rate = 2 * real(unpacked ? machine_.lanes : machine_.multiply_adds);
    if (unpacked && work_.b.storage == block::Storage::columns) {
      // Dot products load more for each multiply, and end by adding their lanes up.
      return real(shape.m) * real(shape.n) * real(shape.k + 64 * steps) / (0.65 * rate);
    }
    // Columns past the last whole register tile go a vector at a time, at half the rate. Loading
    // and storing a tile's sums costs as much as a few more steps along K.
    const Index rest = round_up(shape.n % machine_.tile_width, machine_.lanes);
    const Index columns = round_down(shape.n, machine_.tile_width) + 2 * rest;
    return real(shape.m) * real(columns) * real(shape.k + 8 * steps) / rate;
  }

  /// For `lines` × `depth` of an operand of `all_lines` × `all_depth`, whose `form` is that of A.
  double fetch_cycles(const block::OperandForm& form, Index lines, Index depth, Index all_lines,
                      Index all_depth, Index steps) const {
    const double size = real(element_bytes(form.dtype));
    const double bytes = real(lines) * real(depth) * size;
    const double whole = real(all_lines) * real(all_depth) * size;
    if (whole <= real(machine_.caches.l2_share())) return bytes / 32;

    // The hardware takes a while to follow each new run of addresses.
    constexpr double per_run = 60;
    Index runs = 1;
    if (form.storage == block::Storage::rows && blocking_.block.k < all_depth) runs = lines * steps;
    if (form.storage == block::Storage::columns && lines < all_lines) runs = depth;
    const bool in_memory = whole > real(machine_.caches.l3) / 8;
    return (bytes + per_run * 6 * real(runs)) / (in_memory ? 6 : 16);
  }

  const block::Workload& given_;
  block::Workload work_;
  const block::Machine& machine_;
  const block::Blocking& blocking_;
};

}  // namespace tilewright::detail
