#pragma once

#include <string>
#include <vector>

#include "tilewright/gemm/plan.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops {

/// How the ready operators would run a product, and why. Cycles are the cost model's.
struct Explanation {
  struct Step {
    schedule::WorkItem item;
    double begin_cycle;
    double end_cycle;
  };

  struct Alternative {
    Choice choice;
    double cycles;
  };

  GemmPlan plan;
  std::string reason{};

  /// For each worker, in running order, if they all keep pace.
  std::vector<std::vector<Step>> work{};

  /// The mean worker's multiplications over the busiest's: 1 is perfect.
  double balance = 1;

  /// Operations for each byte of the operands and the result.
  double arithmetic_intensity = 0;

  double cycles = 0;

  /// The cheapest of each pipeline and schedule that the planner weighed, cheapest first.
  std::vector<Alternative> alternatives{};
};

/// Runs nothing, so `execution.choice.workers` may be another machine's number.
Result<Explanation> explain(const ProductKind& kind, const Execution& execution = {});

}  // namespace tilewright::ops
