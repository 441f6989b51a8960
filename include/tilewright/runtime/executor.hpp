#pragma once

#include <atomic>
#include <exception>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/index.hpp"

namespace tilewright {

using TaskRef = FunctionRef<void(int)>;

/// A callback that workers run between tiles, for example to advance a transfer. It is called
/// often, and from several threads at once.
using ProgressCallback = FunctionRef<void()>;

/// The threads that operators run on. Derive from it to lend them your own.
class Executor {
 public:
  virtual ~Executor() = default;

  /// How many tasks are worth making.
  virtual int concurrency() const = 0;

  /// Calls `task` once with each index below `count`, and returns when all have returned. They may
  /// run in any order, at once or one after another: no task waits for another. If tasks throw,
  /// one of the exceptions reaches the caller.
  virtual void run(int count, TaskRef task) = 0;
};

/// Runs everything on the calling thread.
class SerialExecutor final : public Executor {
 public:
  int concurrency() const override { return 1; }

  void run(int count, TaskRef task) override {
    for (int index = 0; index < count; ++index) task(index);
  }
};

/// Returns the tasks that belong to one of `threads`. Fewer tasks than threads are spread evenly,
/// so a task's place in its launch decides its NUMA node, whatever the launch's size. A worker
/// thereby reads the slice of a weight that it packed. An Executor should deal its tasks so.
constexpr Range tasks_of(Index thread, Index threads, Index tasks) {
  const Index first = ceil_div(thread * tasks, threads);
  return {first, ceil_div((thread + 1) * tasks, threads) - first};
}

namespace detail {

/// Carries the first exception from any thread to the one that started the tasks.
class FirstException {
 public:
  void guard(TaskRef task, int index) noexcept {
    try {
      task(index);
    } catch (...) {
      if (!caught_.test_and_set()) exception_ = std::current_exception();
    }
  }

  /// Call once every task has returned.
  void rethrow() const {
    if (exception_) std::rethrow_exception(exception_);
  }

 private:
  std::atomic_flag caught_;
  std::exception_ptr exception_;
};

}  // namespace detail
}  // namespace tilewright
