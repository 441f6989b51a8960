#include "functions.hpp"

namespace tilewright::ggml {
namespace {

/// Returns the name of the epilogue function that the node is, or that gates it; or else nothing.
std::string_view function_name(Node node) {
  struct Known {
    ggml_op op;
    int kind;
    std::string_view name;
  };
  static constexpr std::array known{Known{GGML_OP_ADD, 0, add.name},
                                    Known{GGML_OP_SUB, 0, subtract.name},
                                    Known{GGML_OP_MUL, 0, multiply.name},
                                    Known{GGML_OP_DIV, 0, divide.name},
                                    Known{GGML_OP_SQRT, 0, sqrt.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_ABS, abs.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_NEG, negative.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_EXP, exp.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_TANH, tanh.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_RELU, relu.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_SIGMOID, sigmoid.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_SILU, silu.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_GELU, gelu_tanh.name},
                                    Known{GGML_OP_UNARY, GGML_UNARY_OP_GELU_ERF, gelu.name},
                                    Known{GGML_OP_GLU, GGML_GLU_OP_REGLU, relu.name},
                                    Known{GGML_OP_GLU, GGML_GLU_OP_SWIGLU, silu.name},
                                    Known{GGML_OP_GLU, GGML_GLU_OP_SWIGLU_CLAMP, silu.name},
                                    Known{GGML_OP_GLU, GGML_GLU_OP_SWIGLU_OAI, sigmoid.name},
                                    Known{GGML_OP_GLU, GGML_GLU_OP_GEGLU, gelu_tanh.name},
                                    Known{GGML_OP_GLU, GGML_GLU_OP_GEGLU_ERF, gelu.name}};
  const auto* const found = std::ranges::find_if(known, [&](const Known& own) {
    return own.op == node->op && own.kind == parameter<int>(node, 0);
  });
  return found != known.end() ? found->name : std::string_view();
}

bool is_softplus(Node node) {
  return node->op == GGML_OP_UNARY && parameter<int>(node, 0) == GGML_UNARY_OP_SOFTPLUS;
}

Value clamped(epilogue::Program& program, Value x, f32 least, f32 most) {
  return program.call(maximum, program.call(minimum, x, program.scalar(most)),
                      program.scalar(least));
}

Value apply_gate(epilogue::Program& program, Node node, Value gate, Value up) {
  const int kind = parameter<int>(node, 0);
  if (kind == GGML_GLU_OP_SWIGLU_OAI || kind == GGML_GLU_OP_SWIGLU_CLAMP) {
    const f32 limit = parameter<f32>(node, 3);
    gate = program.call(minimum, gate, program.scalar(limit));
    up = clamped(program, up, -limit, limit);
  }
  if (kind != GGML_GLU_OP_SWIGLU_OAI)
    return program.call(multiply, program.call(function_name(node), std::array{gate}), up);
  const Value steeper = program.call(multiply, gate, program.scalar(parameter<f32>(node, 2)));
  const Value gated = program.call(multiply, gate, program.call(sigmoid, steeper));
  return program.call(multiply, gated, program.call(add, up, program.scalar(1)));
}

/// ggml repeats a source whose size divides the result's, but an array only broadcasts from 1.
bool broadcasts_to(Node source, Node node) {
  for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
    if (source->ne[axis] != 1 && source->ne[axis] != node->ne[axis]) return false;
  }
  return true;
}

}  // namespace

Value softplus(epilogue::Program& program, Value x) {
  const Value small = program.call(exp, program.call(negative, program.call(abs, x)));
  return program.call(add, program.call(relu, x), program.call(log1p, small));
}

bool is_function(Node node) {
  const auto is_rows = [](Node own) { return own == nullptr || is_float_rows(own); };
  if (!is_rows(node) || !std::ranges::all_of(node->src, is_rows)) return false;
  if (node->op == GGML_OP_SCALE || node->op == GGML_OP_CLAMP) return has_at_most(node, 1, 2);
  if (node->op == GGML_OP_SQR) return has_at_most(node, 1, 0);
  if (is_softplus(node)) return has_at_most(node, 1, 1);
  if (function_name(node).empty()) return false;
  if (node->op == GGML_OP_GLU) return has_at_most(node, 2, 4);
  return has_at_most(node, 2, 1) && (node->src[1] == nullptr || broadcasts_to(node->src[1], node));
}

Value apply_function(epilogue::Program& program, Node node, FunctionRef<Value(int)> operand) {
  const Value x = operand(0);
  if (node->op == GGML_OP_GLU) return apply_gate(program, node, x, operand(1));
  if (is_softplus(node)) return softplus(program, x);
  if (node->op == GGML_OP_SQR) return program.call(multiply, x, x);
  if (node->op == GGML_OP_CLAMP)
    return clamped(program, x, parameter<f32>(node, 0), parameter<f32>(node, 1));
  if (node->op == GGML_OP_SCALE) {
    const f32 factor = parameter<f32>(node, 0);
    const f32 bias = parameter<f32>(node, 1);
    const Value scaled = program.call(multiply, x, program.scalar(factor));
    return bias == 0 ? scaled : program.call(add, scaled, program.scalar(bias));
  }
  if (node->src[1] == nullptr) return program.call(function_name(node), std::array{x});
  return program.call(function_name(node), std::array{x, operand(1)});
}

}  // namespace tilewright::ggml
