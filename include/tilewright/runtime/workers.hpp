#pragma once

#include "tilewright/runtime/executor.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::detail {

/// The workers of one launch.
struct Workers {
  Executor* executor;
  int count;
  Timeline* timelines;  ///< One for each, or null.

  const Chore* chore = nullptr;

  /// One of them, for a launch of its own.
  Workers alone(Tracer tracer) const { return {nullptr, 1, tracer.timeline, chore}; }

  Workers first(int some) const { return {executor, some, timelines, chore}; }

  /// Calls `function(worker, tracer)` for each.
  template <class Function>
  void run(const Function& function) const {
    // Captured by value, as each pointer that a worker follows is a miss in this core's cache.
    const auto task = [function, timelines = timelines](int worker) {
      const Tracer tracer{timelines != nullptr ? timelines + worker : nullptr};
      function(worker, tracer);
      tracer.enter(Phase::wait);
    };
    count == 1 ? task(0) : executor->run(count, task);
  }
};

}  // namespace tilewright::detail
