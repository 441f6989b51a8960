#pragma once

#ifndef _OPENMP
#error "tilewright/runtime/openmp_executor.hpp needs OpenMP: compile with -fopenmp"
#endif

#include <omp.h>

#include <algorithm>

#include "tilewright/runtime/executor.hpp"
#include "tilewright/runtime/fork.hpp"

namespace tilewright {

/// The host program's OpenMP threads.
///
/// It uses only the calling thread inside a parallel region, and also in the child of a fork, where
/// GNU OpenMP would wait for ever for its parent's threads.
class OpenMpExecutor final : public Executor {
 public:
  int concurrency() const override {
    return omp_in_parallel() != 0 || detail::fork_generation() != 0 ? 1 : omp_get_max_threads();
  }

  void run(int count, TaskRef task) override {
    if (std::min(count, concurrency()) <= 1) return SerialExecutor{}.run(count, task);
    detail::FirstException failure;
    // Always use the whole team, because a runtime that is asked for fewer threads ends the rest.
#pragma omp parallel for schedule(static, 1)
    for (int index = 0; index < count; ++index) failure.guard(task, index);
    failure.rethrow();
  }
};

}  // namespace tilewright
