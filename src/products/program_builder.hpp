#pragma once

#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops::detail {

/// The activations' names, in the order of Activation after `none`.
inline constexpr std::array activation_names{relu.name, gelu.name,    gelu_tanh.name,
                                             silu.name, sigmoid.name, tanh.name};

inline epilogue::Program::Value activated(epilogue::Program& program,
                                          epilogue::Program::Value value, Activation activation) {
  if (activation == Activation::none) return value;
  const std::size_t number = static_cast<std::size_t>(activation) - 1;
  return program.call(number < activation_names.size() ? activation_names[number] : "?",
                      std::array{value});
}

/// Builds an epilogue from the terms that are asked for. With none, it adds no step at all.
class ProgramBuilder {
  using Program = epilogue::Program;

 public:
  explicit ProgramBuilder(Program& program) : program_(program) {}

  void scale(f32 factor) {
    if (factor != 1) value_ = scaled(value(), factor);
  }

  void add_array(std::string_view name, const std::optional<AnyArray>& array, f32 factor = 1) {
    if (!array || factor == 0) return;
    const Program::Value sum = value();
    value_ = program_.call(add, sum, scaled(program_.load(*array, name), factor));
  }

  void activate(Activation activation) {
    if (activation != Activation::none) value_ = activated(program_, value(), activation);
  }

  void finish_with(const Program* epilogue) {
    if (epilogue != nullptr) program_.then(*epilogue);
  }

 private:
  Program::Value value() { return value_ ? *value_ : program_.accumulator(); }

  Program::Value scaled(Program::Value value, f32 factor) {
    return factor == 1 ? value : program_.call(multiply, value, program_.scalar(factor));
  }

  Program& program_;
  std::optional<Program::Value> value_;
};

}  // namespace tilewright::ops::detail
