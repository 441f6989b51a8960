#pragma once

#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/schedule/one_of.hpp"

// The part of the cost model that every launch shares: from the price of an item to the time of a
// schedule. It lists the schedule's items, so a new schedule needs no cost function.

namespace tilewright::detail {

/// One worker's time for an item.
using ItemCycles = FunctionRef<double(const schedule::WorkItem&)>;

/// Returns how many workers, up to `most`, would each get enough work to repay the handover.
inline int useful_workers(double cycles, int most) {
  constexpr double cycles_worth_a_worker = 6000;
  return static_cast<int>(std::clamp(cycles / cycles_worth_a_worker, 1.0, real(most)));
}

/// Estimates a share's time from its first two items and their number, found by bisection.
inline double share_cycles(const schedule::detail::AnySchedule& schedule,
                           const schedule::Grid& grid, Index share, ItemCycles item_cycles) {
  constexpr Index sampled_items = 2;
  double cycles = 0;
  Index count = 0;
  for (; count < sampled_items; ++count) {
    const auto item = schedule.item(grid, share, count);
    if (!item) return cycles;
    cycles += item_cycles(*item);
  }
  Index beyond = count;
  while (schedule.item(grid, share, beyond)) beyond *= 2;
  while (count < beyond) {
    const Index middle = (count + beyond) / 2;
    schedule.item(grid, share, middle) ? count = middle + 1 : beyond = middle;
  }
  return cycles * real(count) / sampled_items;
}

/// Estimates the cycles until the last worker is done, if they take the shares in turn. With many
/// workers or many waves, it prices only a sample.
inline double makespan(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid,
                       const arch::Prices& prices, ItemCycles item_cycles) {
  constexpr Index sampled_workers = 12;
  constexpr Index sampled_waves = 6;
  const Index shares = schedule.outline(grid).shares;
  const Index workers = std::min(grid.workers, shares);
  double longest = 0;
  double last = 0;
  for (Index sample = 0; sample < std::min(workers, sampled_workers); ++sample) {
    const Index worker = even_part(workers, std::min(workers, sampled_workers), sample).begin;
    const Index waves = ceil_div(shares - worker, grid.workers);
    // The last waves are where schedules differ. The first stands for all that are left out.
    const Index skipped = std::max<Index>(waves - sampled_waves, 0);
    double own = 0;
    for (Index wave = 0; wave < waves; wave += wave == 0 ? skipped + 1 : 1) {
      const double share = share_cycles(schedule, grid, wave * grid.workers + worker, item_cycles);
      own += share * real(wave == 0 ? skipped + 1 : 1);
      if (wave + 1 == waves) last = std::max(last, share);
    }
    longest = std::max(longest, own);
  }
  // Cores start at different times and differ in pace, so the last share ends late.
  const double straggling = 0.03 * last + 0.1 * std::min(last, 100000.0);
  return longest + (workers > 1 ? prices.handover + straggling : 0);
}

}  // namespace tilewright::detail
