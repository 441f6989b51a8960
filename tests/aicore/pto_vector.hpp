#pragma once

#include "pto_text.hpp"
#include "tilewright/aicore/tile/copy.hpp"

// What PTO's vector instructions compute.

namespace tilewright::test {

/// A tile in UB, or else a number.
struct PtoOperand {
  aicore::Tile tile{};
  f32 number = 0;
};

using PtoFunction = f32 (*)(f32, f32);

inline PtoFunction pto_function(const std::string& name) {
  static const std::map<std::string, PtoFunction> all{
      {"add", [](f32 x, f32 y) { return x + y; }},
      {"sub", [](f32 x, f32 y) { return x - y; }},
      {"mul", [](f32 x, f32 y) { return x * y; }},
      {"div", [](f32 x, f32 y) { return x / y; }},
      {"max", [](f32 x, f32 y) { return std::max(x, y); }},
      {"min", [](f32 x, f32 y) { return std::min(x, y); }},
      {"lt", [](f32 x, f32 y) { return x < y ? 1.F : 0.F; }},
      {"le", [](f32 x, f32 y) { return x <= y ? 1.F : 0.F; }},
      {"gt", [](f32 x, f32 y) { return x > y ? 1.F : 0.F; }},
      {"ge", [](f32 x, f32 y) { return x >= y ? 1.F : 0.F; }},
      {"ne", [](f32 x, f32 y) { return x != y ? 1.F : 0.F; }},
      {"neg", [](f32 x, f32) { return -x; }},
      {"abs", [](f32 x, f32) { return std::abs(x); }},
      {"relu", [](f32 x, f32) { return std::max(x, 0.F); }},
      {"sqrt", [](f32 x, f32) { return std::sqrt(x); }},
      {"exp", [](f32 x, f32) { return std::exp(x); }},
      {"log", [](f32 x, f32) { return std::log(x); }},
      {"rint", [](f32 x, f32) { return std::nearbyint(x); }},
      {"same", [](f32 x, f32) { return x; }}};
  const auto found = all.find(name);
  if (found == all.end()) throw std::runtime_error("PTO has no function " + name);
  return found->second;
}

/// Returns the function of an instruction's elements.
inline PtoFunction pto_function(const PtoLine& line, std::span<const PtoOperand> inputs,
                                DType result) {
  std::string name = line.operation.substr(std::string_view("pto.t").size());
  if (name.starts_with("cmp")) return pto_function(line.after("cmp"));
  if (name == "cvt") return pto_function(inputs[0].tile.dtype == result ? "rint" : "same");
  if (name == "mov" || name == "sel" || name.ends_with("expand") || name == "expands")
    return pto_function("same");
  if (name.starts_with("colexpand")) name = name.substr(name.size() - 3);
  if (inputs.size() == 2 && name.size() == 4) name.pop_back();  // One of them is a number.
  return pto_function(name);
}

inline bool is_pto_reduction(const PtoLine& line) {
  const std::string& name = line.operation;
  return name == "pto.trowsum" || name == "pto.trowmax" || name == "pto.tcolsum" ||
         name == "pto.tcolmax";
}

/// A reduction of rows has a second input, which it overwrites.
inline void issue_pto_reduction(aicore::Core& core, const PtoLine& line,
                                std::vector<PtoOperand> inputs, const aicore::Tile& out) {
  const bool of_rows = line.operation.starts_with("pto.trow");
  const PtoFunction combine = pto_function(line.operation.ends_with("sum") ? "add" : "max");
  inputs.resize(2);
  const aicore::Tile from = inputs[0].tile;
  const aicore::Tile spare = inputs[1].tile;
  if (of_rows ? out.rows() != from.rows() || out.columns() != 1 || spare.bytes() != from.bytes()
              : out.columns() != from.columns() || out.rows() != 1)
    throw std::runtime_error("an operand has the wrong shape in" + line.text);
  core.issue({"a reduction", aicore::Pipe::vector, 1, {&from}, {&out, &spare}}, [=] {
    aicore::write_tile(std::vector<f32>(static_cast<std::size_t>(spare.rows() * spare.columns())),
                       spare);
    std::vector<f32> results(static_cast<std::size_t>(out.rows() * out.columns()));
    for (Index i = 0; const f32 value : aicore::read_tile<f32>(from)) {
      const auto [row, column] = std::div(i++, from.columns());
      f32& result = detail::nth(results, of_rows ? row : column);
      result = (of_rows ? column : row) == 0 ? value : combine(result, value);
    }
    aicore::write_tile(results, out);
  });
}

/// Records an instruction of pipe V. A mask has a bit for each element.
inline void issue_pto_vector(aicore::Core& core, const PtoLine& line,
                             std::vector<PtoOperand> inputs, const aicore::Tile& out) {
  const PtoFunction function = pto_function(line, inputs, out.dtype);
  const bool compares = line.operation.starts_with("pto.tcmp");
  const bool selects = line.operation == "pto.tsel";
  const aicore::Tile shape = compares ? inputs[0].tile : out;
  const std::size_t repeated = inputs.size() - 1;
  const bool down = line.operation.starts_with("pto.tcolexpand");
  const bool along = line.operation == "pto.trowexpand";
  const aicore::Tile spare = selects ? inputs.back().tile : aicore::Tile{};
  const std::string& name = line.operation;
  const bool needs_one_pitch =
      name == "pto.tcvt" || name == "pto.tmov" || (down && inputs.size() == 2);
  if (needs_one_pitch && inputs[0].tile.layout.mode<1>().extent != out.layout.mode<1>().extent)
    throw std::runtime_error("the tiles have two pitches in" + line.text);
  inputs.resize(3);
  for (std::size_t i = selects ? 1 : 0; i < inputs.size(); ++i) {
    const aicore::Tile& own = inputs[i].tile;
    if (own.memory == aicore::Memory::ub &&
        (own.rows() != (down && i == repeated ? 1 : shape.rows()) ||
         own.columns() != (along ? 1 : shape.columns())))
      throw std::runtime_error("an input has the wrong shape in" + line.text);
  }
  const auto compute = [=] {
    aicore::write_tile(std::vector<f32>(static_cast<std::size_t>(spare.rows() * spare.columns())),
                       spare);
    std::array<std::vector<f32>, 3> held;
    for (std::size_t i = 0; i < held.size(); ++i) held[i] = aicore::read_tile<f32>(inputs[i].tile);
    std::vector<f32> results(static_cast<std::size_t>(out.rows() * out.columns()));
    for (Index row = 0; row < shape.rows(); ++row) {
      for (Index column = 0; column < shape.columns(); ++column) {
        const auto at = [&](std::size_t i, Index place) {
          const aicore::Tile& own = inputs[i].tile;
          return own.empty() ? inputs[i].number
                             : detail::nth(held[i], row % own.rows() * own.columns() +
                                                        place % own.columns());
        };
        const int bit = 1 << column % 8;
        const f32 value = selects
                              ? at((static_cast<int>(at(0, column / 8)) & bit) != 0 ? 1 : 2, column)
                              : function(at(0, column), at(1, column));
        if (compares) {
          detail::nth(results, row * out.columns() + column / 8) += value * static_cast<f32>(bit);
        } else {
          detail::nth(results, row * out.columns() + column) = value;
        }
      }
    }
    aicore::write_tile(results, out);
  };
  core.issue({"a vector instruction",
              aicore::Pipe::vector,
              1,
              {&inputs[0].tile, &inputs[1].tile, &inputs[2].tile},
              {&out, &spare}},
             compute);
}

}  // namespace tilewright::test
