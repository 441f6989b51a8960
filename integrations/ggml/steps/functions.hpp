#pragma once

#include "../tensors.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/epilogue/program.hpp"

// ggml's element-wise operators, as steps of an epilogue.

namespace tilewright::ggml {

using Value = epilogue::Program::Value;

/// Whether `apply_function` can express the node.
bool is_function(Node node);

/// Adds the steps of such a node. `operand(i)` adds those of its source i; for a gated activation,
/// 0 is the gate and 1 is what it multiplies.
Value apply_function(epilogue::Program& program, Node node, FunctionRef<Value(int)> operand);

/// Adds log(1 + e^x) to the program.
Value softplus(epilogue::Program& program, Value x);

}  // namespace tilewright::ggml
