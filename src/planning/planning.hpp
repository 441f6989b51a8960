#pragma once

#include "tilewright/device/composition.hpp"
#include "tilewright/gemm/plan.hpp"
#include "tilewright/ops/tuning.hpp"

namespace tilewright::ops::detail {

/// What the ready products of floats are composed of.
using Parts = tilewright::detail::Composition<>::With<FastMath>::Type;

/// Returns `execution` with the process's tuning, if it has none of its own.
Result<Execution> with_default_tuning(const Execution& execution);

/// What the ready operators would ask the planner for contiguous operands of this kind, with a
/// result of A's type and no epilogue.
Result<tilewright::detail::PlanRequest> request_for(const ProductKind& kind,
                                                    const Execution& execution);

inline Result<Choice> choice_for(const ProductKind& kind, const Execution& execution) {
  const auto request = request_for(kind, execution);
  TILEWRIGHT_TRY(request.status());
  const auto recipe = request->recipe(nullptr);
  TILEWRIGHT_TRY(recipe.status());
  return GemmPlan(*recipe).choice();
}

}  // namespace tilewright::ops::detail
