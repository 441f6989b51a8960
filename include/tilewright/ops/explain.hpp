#pragma once

#include <string>
#include <vector>

#include "tilewright/gemm/plan.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops {

/// How a launch's work is divided among its workers, and why. Cycles are the cost model's.
struct WorkDivision {
  struct Step {
    schedule::WorkItem item;
    double begin_cycle;
    double end_cycle;
  };

  struct Alternative {
    Choice choice;
    double cycles;
  };

  std::string reason{};

  /// Each worker's steps in running order, assuming that all workers are equally fast.
  std::vector<std::vector<Step>> work{};

  /// The mean worker's work over the busiest's: 1 is perfect.
  double balance = 1;

  /// Operations for each byte of the operands and the result.
  double arithmetic_intensity = 0;

  double cycles = 0;

  /// The cheapest of each pipeline and schedule that the planner weighed, cheapest first.
  std::vector<Alternative> alternatives{};
};

/// How the ready operators would run a product.
struct Explanation : WorkDivision {
  GemmPlan plan;
};

/// How one launch of a tile program runs.
struct CallExplanation : WorkDivision {
  StoredProgramKind kind;
  Choice choice;  ///< Its block is the tiling's rows, columns and step along the depth.
  schedule::Grid grid;
  Index workspace_bytes;
  Index partial_result_bytes;  ///< The part of the workspace that holds split blocks' states.
};

/// Explains a product without running it, so `execution.choice.workers` may be another machine's.
Result<Explanation> explain(const ProductKind& kind, const Execution& execution = {});

/// Calls a function once, and explains each tile program that it launches on this thread:
/// attention, an FFN, a MoE, or one of your own. Unless it `runs`, those launches only plan, and
/// leave their outputs unspecified.
Result<std::vector<CallExplanation>> explain_call(FunctionRef<Status()> call, bool runs = true);

}  // namespace tilewright::ops
