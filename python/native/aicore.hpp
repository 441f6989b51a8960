#pragma once

#include "call.hpp"
#include "tilewright/ops/aicore_fused.hpp"

// What the bindings of tilewright.aicore share.

namespace tilewright::python {

/// Converts the fields of an aicore.Options. The result borrows from `options` and `call`.
ops::aicore::Settings chip_settings(const nb::dict& options, DType operands, Call& call);

/// Converts the tuple (dtype, out_dtype, weights, activations), from which the result borrows.
ops::aicore::Types chip_types(nb::handle given);

/// Converts the tuple (m, n, k, batches, types).
ops::aicore::Problem chip_problem(const nb::tuple& problem);

/// Converts the arguments of `simulate_attention`, by their names.
ops::aicore::AttentionProblem attention_problem(const nb::dict& sizes, const nb::tuple& types);

/// Returns the options that reproduce a run, its report, and its `hidden` or None.
nb::tuple chip_result(ops::aicore::Run run);

void bind_aicore_operators(nb::module_& module);
void bind_aicore_emit(nb::module_& module);

}  // namespace tilewright::python
