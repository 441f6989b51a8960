#pragma once

#include "tilewright/aicore/tile/vector.hpp"
#include "tilewright/tile/reduce.hpp"
#include "tilewright/tile/vector_math.hpp"

// A vector core's operations as data: what each costs, and what it computes.

namespace tilewright::aicore::detail {

/// How many of the chip's instructions an operation takes, and their cycles for 256 bytes on an A2.
struct VectorCost {
  int instructions = 1;
  int cycles = 2;
};

/// A function of the user's own cannot be looked into, and is timed as four additions.
inline constexpr VectorCost unknown_cost{4, 8};

/// Returns the cost of a function of epilogue/functions.hpp. The published costs are those of
/// single instructions. The others are sums over the usual way to compute the function.
constexpr VectorCost cost_of(std::string_view function) {
  constexpr std::array<std::pair<std::string_view, VectorCost>, 19> costs{{
      {"relu", {1, 1}},
      {"negative", {1, 1}},
      {"abs", {1, 1}},
      {"divide", {1, 4}},
      {"log1p", {2, 3}},
      {"less", {2, 4}},
      {"less_equal", {2, 4}},
      {"greater", {2, 4}},
      {"greater_equal", {2, 4}},
      {"where", {2, 4}},
      {"sigmoid", {4, 8}},
      {"silu", {4, 8}},
      {"tanh", {5, 9}},
      {"gelu_tanh", {7, 13}},
      {"erf", {14, 24}},
      {"gelu", {17, 28}},
      {"round_to_f16", {2, 2}},
      {"round_to_bf16", {2, 2}},
      {"round_to_integer", {2, 2}},
  }};
  for (const auto& [name, cost] : costs) {
    if (name == function) return cost;
  }
  return {};
}

/// The operands of an operation as f32, the result first. A number is a 1×1 matrix.
using Values = std::span<const RowMajor<f32>>;

struct VectorOperation {
  const char* name;
  VectorCost cost;

  /// `first` is the number of the operands' first row, or column, in the tiles that they are strips
  /// of.
  std::function<void(Values values, Index first)> compute;

  /// Whether an element of the result depends only on the operands' elements at its place.
  bool is_elementwise = false;
};

/// An operand of a VectorOperation: a tile in UB, or a number.
struct Argument {
  Tile tile{};
  std::optional<f32> number{};
  bool reads = true;
  bool writes = false;
  std::array<bool, 2> is_repeated{};  ///< As in Broadcasts.
};

inline constexpr std::size_t most_arguments = 4;

/// Repeats a single row or column, up to the shape of `like`.
inline Matrix<const f32> broadcast(const RowMajor<f32>& value, const RowMajor<f32>& like) {
  return {value.data(), Layout(mode(like.rows(), value.rows() == 1 ? 0 : value.columns()),
                               mode(like.columns(), value.columns() == 1 ? Index{0} : Index{1}))};
}

/// Makes the operation that applies a generic function of `Arity` vectors.
template <std::size_t Arity, class Function>
VectorOperation elementwise(const char* name, VectorCost cost, const Function& function) {
  const auto compute = [function](Values values, Index /*first*/) {
    [&]<std::size_t... Input>(std::index_sequence<Input...>) {
      const std::array inputs{broadcast(values[Input + 1], values[0])...};
      tile::generate<arch::Portable>(
          values[0], [&](const auto& lanes) { return function(lanes.read(inputs[Input])...); });
    }
    (std::make_index_sequence<Arity>());
  };
  return {name, cost, compute, true};
}

inline const VectorOperation& broadcasting() {
  static const VectorOperation operation =
      elementwise<1>("broadcast", {1, 1}, [](const auto& value) { return value; });
  return operation;
}

/// Numbers the elements of one row or one column, from the number that is its operand.
inline const VectorOperation& numbering() {
  static const VectorOperation operation{"number", {}, [](Values values, Index first) {
                                           const RowMajor<f32>& out = values[0];
                                           for (Index i = 0; i < out.rows() * out.columns(); ++i)
                                             out.data()[i] = values[1](0, 0) + f32(first + i);
                                         }};
  return operation;
}

template <class Combine>
VectorOperation row_reduction(const char* name, const Combine& combine, f32 identity) {
  return {name, {}, [=](Values values, Index /*first*/) {
            const RowMajor<const f32> from = values[1];
            tile::reduce_rows<arch::Portable>(
                values[0], from.columns(), [&](const auto& lanes) { return lanes.read(from); },
                combine, identity);
          }};
}

/// A result of one row gets only the last row of the scan.
template <class Combine>
VectorOperation column_scan(const char* name, const Combine& combine, f32 identity) {
  return {name, {}, [=](Values values, Index /*first*/) {
            const RowMajor<const f32> from = values[1];
            std::fill_n(values[0].data(), values[0].columns(), identity);
            tile::scan_columns<arch::Portable>(
                values[0], from.rows(), [&](const auto& lanes) { return lanes.read(from); },
                combine, identity);
          }};
}

inline double cycles_of(const Core& core, VectorCost cost, std::span<const Argument> arguments) {
  double pass = 0;
  for (const Argument& argument : arguments) {
    pass = std::max(pass, pass_cycles(core, argument.tile));
    if (argument.number && cost.instructions == 1 && cost.cycles == 2) cost.cycles = 1;
    if (argument.tile.dtype == DType::i32) cost = {cost.instructions + 1, cost.cycles + 1};
  }
  const Chip& chip = core.chip();
  if (chip.vector_start_cycles == 0) return cost.instructions * pass;
  // The engine adds the start of the first instruction.
  return cost.cycles * pass + std::max(cost.instructions - 1, 0) * chip.vector_start_cycles;
}

/// Records an operation on pipe V, which may be a `step` of an epilogue.
inline void execute(Core& core, const VectorOperation& operation,
                    std::span<const Argument> arguments, Index first = 0, int step = -1) {
  static constexpr Tile none{};
  const auto tile = [&](std::size_t i, bool Argument::*access) {
    return i < arguments.size() && arguments[i].*access ? &arguments[i].tile : &none;
  };
  const auto read = [&](std::size_t i) { return tile(i, &Argument::reads); };
  Modifiers modifiers{
      .is_function = true, .is_elementwise = operation.is_elementwise, .step = step};
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    modifiers.numbers[i - 1] = arguments[i].number;
    modifiers.broadcasts[i - 1] = arguments[i].is_repeated;
  }
  std::vector<Argument> kept;
  if (core.computes()) kept.assign(arguments.begin(), arguments.end());
  core.issue({operation.name,
              Pipe::vector,
              cycles_of(core, operation.cost, arguments),
              {read(0), read(1), read(2), read(3)},
              {tile(0, &Argument::writes), tile(1, &Argument::writes)},
              false,
              1,
              &modifiers},
             [&operation, kept, first] {
               std::vector<std::vector<f32>> held;
               std::vector<RowMajor<f32>> values;
               held.reserve(kept.size());
               for (const auto& [own, number, reads, writes, is_repeated] : kept) {
                 held.push_back(number ? std::vector{*number} : read_tile<f32>(own));
                 values.push_back(row_major(held.back().data(), number ? 1 : own.rows(),
                                            number ? 1 : own.columns()));
               }
               operation.compute(values, first);
               for (std::size_t i = 0; i < kept.size(); ++i) {
                 if (kept[i].writes) write_tile(held[i], kept[i].tile);
               }
             });
}

}  // namespace tilewright::aicore::detail
