#pragma once

#include <atomic>

#include "tilewright/core/index.hpp"

namespace tilewright::detail {

struct alignas(cache_line_bytes) Counter {
  std::atomic<Index> value{0};
};

/// Counts the tasks of a stage as they end. No more than eight add to any counter: the last of them
/// goes on to the next level. The counters only ever rise, so a new round needs no clearing.
class ArrivalTree {
 public:
  static constexpr Index fan_in = 8;

  static constexpr Index counters_for(Index tasks) {
    return tasks <= fan_in ? 1 : ceil_div(tasks, fan_in) + counters_for(ceil_div(tasks, fan_in));
  }

  /// It borrows `counters_for(tasks)` counters, which must begin at zero.
  ArrivalTree(Counter* counters, Index tasks)
      : counters_(counters), root_(counters + counters_for(tasks) - 1), tasks_(tasks) {
    for (at_root_ = tasks; at_root_ > fan_in;) at_root_ = ceil_div(at_root_, fan_in);
  }

  void arrive(Index task) const {
    Counter* level = counters_;
    for (Index count = tasks_; count > fan_in; count = ceil_div(count, fan_in)) {
      task /= fan_in;
      const Index members = Range{0, count}.part(task * fan_in, fan_in).size;
      if ((level[task].value.fetch_add(1, std::memory_order_acq_rel) + 1) % members != 0) return;
      level += ceil_div(count, fan_in);
    }
    root_->value.fetch_add(1, std::memory_order_release);
  }

  /// Whether every task has arrived `round` times. If so, their writes are visible.
  bool has_ended(Index round) const {
    return root_->value.load(std::memory_order_acquire) >= round * at_root_;
  }

 private:
  Counter* counters_;
  Counter* root_;
  Index tasks_;
  Index at_root_;
};

}  // namespace tilewright::detail
