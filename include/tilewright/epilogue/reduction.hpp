#pragma once

#include "tilewright/core/checks.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/scope_exit.hpp"
#include "tilewright/epilogue/totals.hpp"
#include "tilewright/runtime/workspace.hpp"

// Extra outputs of an epilogue that reduce its values along rows or columns.

namespace tilewright {

using epilogue::Reduction;

namespace epilogue {

/// Passes its child's value on, and reduces it. The reduction evaluates the child separately,
/// before the tree is evaluated for the tile.
template <Tree Child>
struct Reduce : Node<Reduce<Child>> {
  /// The reduced array. It holds the child, so that visiting the tree's operands finds both.
  struct Output : Operand {
    static constexpr bool reduces = true;
    Child child;

    template <class Target>
    void reduce(const Tile& finished) const {
      constexpr Index most = 4096;
      alignas(cache_line_bytes) f32 buffer[most];
      const Range rows{0, finished.place.rows.size};
      const Range columns{0, finished.place.columns.size};
      const Index width = std::clamp<Index>(columns.size, 1, totals->best_width());
      for (Index row = 0; row < rows.size; row += most / width) {
        for (Index column = 0; column < columns.size; column += width) {
          const Tile piece =
              finished.slice(rows.part(row, most / width), columns.part(column, width));
          const auto values = row_major(buffer, piece.place.rows.size, piece.place.columns.size);
          tile::generate<Target>(values, child.bind(piece));
          totals->add<Target>(values, piece.place);
        }
      }
    }
  };

  Output output;

  int products() const { return output.child.products(); }

  template <class Visitor>
  void for_each_operand(const Visitor& visitor) const {
    output.child.for_each_operand(visitor);
    visitor(output);
  }

  auto bind(const Tile& tile) const { return output.child.bind(tile); }
};

}  // namespace epilogue

/// An extra output of floats, which broadcasts to the output's shape. Each of its elements gets the
/// reduction of the values that fall on it, and the tree goes on with `value`.
template <epilogue::Tree Child>
[[nodiscard]] auto reduce(const Child& value, const AnyOutput& array, Reduction reduction) {
  return epilogue::Reduce<Child>{{}, {{"a reduction's output", array, true, reduction}, value}};
}

// These two take a Tensor, an Array or a contiguous container, which must outlive the tree.

/// `vector` gets one number for each row of the output.
template <epilogue::Tree Child>
[[nodiscard]] auto reduce_rows(const Child& value, auto&& vector,
                               Reduction reduction = Reduction::sum) {
  const AnyOutput array = detail::as_array(vector);
  return reduce(value, array.with_layout(array.layout().with_axis(0)), reduction);
}

/// `vector` gets one number for each column of the output.
template <epilogue::Tree Child>
[[nodiscard]] auto reduce_columns(const Child& value, auto&& vector,
                                  Reduction reduction = Reduction::sum) {
  const AnyOutput array = detail::as_array(vector);
  return reduce(value, array.with_layout(array.layout().with_axis(1)), reduction);
}

namespace detail {

bool reduces(const auto& epilogue) {
  bool any = false;
  epilogue.for_each_operand(
      [&](const epilogue::Operand& operand) { any |= operand.reduction.has_value(); });
  return any;
}

using ForEachOperand = FunctionRef<void(FunctionRef<void(const epilogue::Operand&)>)>;

inline Status with_totals(ForEachOperand for_each_operand, bool batch_invariant,
                          FunctionRef<Status()> run, bool writes) {
  using epilogue::detail::Totals;
  constexpr Index header_bytes = round_up(bytes_of<Totals>, cache_line_bytes);
  const auto for_each_reduction = [&](FunctionRef<void(const epilogue::Operand&)> visit) {
    for_each_operand([&](const epilogue::Operand& operand) {
      if (operand.reduction) visit(operand);
    });
  };
  Index bytes = 0;
  Status status;
  for_each_reduction([&](const epilogue::Operand& operand) {
    if (status.ok()) status = check_array(operand.name, operand.array);
    if (status.ok()) bytes += header_bytes + Totals::bytes(operand);
  });
  TILEWRIGHT_TRY(status);

  TILEWRIGHT_TRY(with_kept_workspace<Totals>(bytes, [&](std::byte* memory) {
    for_each_reduction([&](const epilogue::Operand& operand) {
      operand.totals = new (memory) Totals(operand, batch_invariant, memory + header_bytes);
      memory += header_bytes + Totals::bytes(operand);
    });
    const ScopeExit forget_totals([&] {
      for_each_reduction([](const epilogue::Operand& operand) { operand.totals = nullptr; });
    });
    status = run();
    if (status.ok() && writes)
      for_each_reduction([](const epilogue::Operand& operand) { operand.totals->write(); });
  }));
  return status;
}

}  // namespace detail

/// Calls `run`, which gives each element of an output to this epilogue once, and then writes the
/// epilogue's reductions, unless `run` fails or `writes` is false. Operators do this themselves; a
/// tile program that stores through an epilogue does it around its launch.
template <Epilogue E>
Status with_reductions(const E& epilogue, bool batch_invariant, FunctionRef<Status()> run,
                       bool writes = true) {
  if (!detail::reduces(epilogue)) return run();
  return detail::with_totals([&](const auto& visit) { epilogue.for_each_operand(visit); },
                             batch_invariant, run, writes);
}

}  // namespace tilewright
