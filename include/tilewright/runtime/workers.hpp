#pragma once

#include "tilewright/runtime/executor.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::detail {

/// The memory of one worker of a launch.
struct TaskMemory {
  std::byte* counters;  ///< They are zero before a launch, and its workers leave them so.
  std::byte* shared;
  std::byte* own;
};

/// The workers of one launch.
struct Workers {
  Executor* executor;
  int count;
  Timeline* timelines;  ///< One for each worker, or null.

  const ProgressCallback* chore = nullptr;

  /// Returns a set of one worker, for a nested launch on the current thread.
  Workers alone(Tracer tracer) const { return {nullptr, 1, tracer.timeline, chore}; }

  Workers first(int some) const { return {executor, some, timelines, chore}; }

  /// Calls `function(worker, tracer)` for each worker.
  template <class Function>
  void run(const Function& function) const {
    // Capture by value, because each pointer that a worker follows is a cache miss on its core.
    const auto task = [function, timelines = timelines](int worker) {
      const Tracer tracer{timelines != nullptr ? timelines + worker : nullptr};
      function(worker, tracer);
      tracer.enter(Phase::wait);
    };
    count == 1 ? task(0) : executor->run(count, task);
  }
};

}  // namespace tilewright::detail
