#pragma once

#include <atomic>

#include "tilewright/core/index.hpp"

// How the workers of a launch share its work out, and meet again.

namespace tilewright::kernel::detail {

/// Hands out a launch's shares after each worker's first.
class ShareQueue {
 public:
  explicit ShareQueue(int workers) : shared_(workers > 1), unclaimed_(workers) {}

  Index claim() {
    if (!shared_) return unclaimed_++;
    return std::atomic_ref(unclaimed_).fetch_add(1, std::memory_order_relaxed);
  }

 private:
  bool shared_;
  alignas(cache_line_bytes) Index unclaimed_;
};

/// Gives one worker the shares that are its own, where share s belongs to worker s mod `workers`.
struct SharesInTurn {
  Index last;
  Index workers;

  Index claim() { return last += workers; }
};

/// Counts one piece of a split block as done. `arrivals` has a count for each slot, which began as
/// 0. If it was the last, the other pieces' sums are visible.
inline bool is_last_to_arrive(Index* arrivals, Range slots) {
  return std::atomic_ref(arrivals[slots.begin]).fetch_add(1, std::memory_order_acq_rel) + 1 ==
         slots.size;
}

}  // namespace tilewright::kernel::detail
