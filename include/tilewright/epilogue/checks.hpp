#pragma once

#include "tilewright/core/checks.hpp"
#include "tilewright/epilogue/epilogue.hpp"

// Checks of the arrays that an epilogue reads and writes.

namespace tilewright::detail {

inline Status check_operand_shape(const epilogue::Operand& operand, const ArrayLayout& out) {
  TILEWRIGHT_TRY(check_array(operand.name, operand.array, Kinds::numbers));
  const ArrayLayout& layout = operand.array.layout();
  if (operand.reduction)
    TILEWRIGHT_TRY(check_type(operand.name, operand.array.dtype(), Kinds::floats));
  const bool is_whole = operand.written && !operand.reduction;
  if (is_whole ? same_shape(layout, out) : broadcasts(layout, out)) return {};
  return invalid_value(operand.name, " has shape ", layout.shape_text(), "; it must ",
                       is_whole ? "have" : "broadcast to", " the output's shape, ",
                       out.shape_text());
}

/// Checks that `written` overlaps none of the epilogue's arrays. With `may_be_output`, it may be
/// the very same array as one that the epilogue loads.
template <class E>
Status check_untouched(const E& epilogue, std::string_view name, const AnyArray& written,
                       bool may_be_output = false) {
  Status status;
  epilogue.for_each_operand([&](const epilogue::Operand& operand) {
    if (status.ok())
      status = check_output(name, written,
                            {{operand.name, operand.array, may_be_output && !operand.written}});
  });
  return status;
}

/// Whether an operator runs its epilogue within `with_reductions`.
enum class Reductions : std::uint8_t { refused, allowed };

/// `inputs` are the arrays that the products read, and `whole` is what loaded arrays broadcast to.
template <Epilogue E>
Status check_epilogue(const E& epilogue, const AnyArray& out, const ArrayLayout& whole,
                      std::span<const epilogue::Operand> inputs,
                      Reductions reductions = Reductions::refused) {
  const auto check = [&](const epilogue::Operand& operand) -> Status {
    const auto& [name, array, written, reduction, totals] = operand;
    if (reduction && reductions == Reductions::refused)
      return invalid_value(
          "the epilogue has a reduction; in this operator it must be element-wise");
    TILEWRIGHT_TRY(check_operand_shape(operand, written && !reduction ? out.layout() : whole));
    // Each element is read before it is written, so an input may be the output itself.
    if (!written)
      return same_elements(array, out) ? Status() : check_disjoint("out", out, name, array);

    TILEWRIGHT_TRY(check_writable(name, array));
    for (const epilogue::Operand& input : inputs) {
      TILEWRIGHT_TRY(check_disjoint(name, array, input.name, input.array));
    }
    return check_disjoint(name, array, "out", out);
  };

  Status status = epilogue.status();
  epilogue.for_each_operand([&](const epilogue::Operand& operand) {
    if (status.ok()) status = check(operand);
  });

  int position = 0;
  epilogue.for_each_operand([&](const epilogue::Operand& stored) {
    int other_position = 0;
    if (stored.written) {
      epilogue.for_each_operand([&](const epilogue::Operand& other) {
        if (other_position++ != position && status.ok()) {
          status = check_disjoint(stored.name, stored.array, other.name, other.array);
        }
      });
    }
    ++position;
  });
  return status;
}

}  // namespace tilewright::detail
