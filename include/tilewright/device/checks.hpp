#pragma once

#include <span>

#include "tilewright/core/overlap.hpp"
#include "tilewright/epilogue/epilogue.hpp"

// Checks of arguments that every operator shares. Each error names the argument.

namespace tilewright::detail {

/// The most elements in an array, and the farthest that one of its axes may reach. It is far above
/// any real array's, and leaves room to compute addresses without overflow.
inline constexpr Index max_elements = Index{1} << 52;

inline Status check_array(std::string_view name, const AnyArray& array) {
  const ArrayLayout& layout = array.layout();
  if (!layout.well_formed()) {
    return invalid_value(name, " has ", layout.rank(), " dimensions; it must have at most ",
                         max_rank, ", and one stride for each");
  }
  Index elements = 1;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const Index extent = layout.extent(axis);
    Index reach = 0;
    if (extent < 0) {
      return invalid_value(name, " has shape ", layout.shape_text(), "; no size may be negative");
    }
    if (__builtin_mul_overflow(elements, std::max<Index>(extent, 1), &elements) ||
        __builtin_mul_overflow(extent, layout.stride(axis), &reach) || elements > max_elements ||
        reach > max_elements || reach < -max_elements) {
      return invalid_value(name, " has shape ", layout.shape_text(),
                           "; its size and strides must stay within 2^52 elements");
    }
  }
  if (array.data() == nullptr && !layout.empty()) {
    return invalid_value(name, " is null, but has shape ", layout.shape_text());
  }
  return {};
}

inline Status check_writable(std::string_view name, const AnyArray& array) {
  if (!may_overlap_itself(array.layout())) return {};
  return invalid_value(name, " has elements that share memory, as a broadcast array does; each ",
                       "element of an output must have its own");
}

inline Status check_apart(std::string_view written_name, const AnyArray& written,
                          std::string_view name, const AnyArray& array) {
  if (!may_overlap(written, array)) return {};
  return invalid_value(written_name, " overlaps ", name, "; they must be in separate memory");
}

/// Whether, from `first_axis` on, `array` broadcasts to `target`.
inline bool broadcasts(const ArrayLayout& array, const ArrayLayout& target, int first_axis = 0) {
  for (int axis = first_axis; axis < array.rank(); ++axis) {
    if (array.extent(axis) != 1 && array.extent(axis) != target.extent(axis)) return false;
  }
  return true;
}

inline bool same_shape(const ArrayLayout& first, const ArrayLayout& second) {
  return broadcasts(first, second) && broadcasts(second, first);
}

inline Status check_operand_shape(const epilogue::Operand& operand, const ArrayLayout& out) {
  TILEWRIGHT_TRY(check_array(operand.name, operand.array));
  const ArrayLayout& layout = operand.array.layout();
  if (operand.written ? same_shape(layout, out) : broadcasts(layout, out)) return {};
  return invalid_value(operand.name, " has shape ", layout.shape_text(), "; it must ",
                       operand.written ? "have" : "broadcast to", " the output's shape, ",
                       out.shape_text());
}

/// `inputs` are the arrays that the products read, and `whole` is what loaded arrays broadcast to.
template <Epilogue E>
Status check_epilogue(const E& epilogue, const AnyArray& out, const ArrayLayout& whole,
                      std::span<const epilogue::Operand> inputs) {
  const auto check = [&](const epilogue::Operand& operand) -> Status {
    const auto& [name, array, written] = operand;
    TILEWRIGHT_TRY(check_operand_shape(operand, written ? out.layout() : whole));
    // Each element is read before it is written, so an input may be the output itself.
    if (!written)
      return same_elements(array, out) ? Status() : check_apart("out", out, name, array);

    TILEWRIGHT_TRY(check_writable(name, array));
    for (const epilogue::Operand& input : inputs) {
      TILEWRIGHT_TRY(check_apart(name, array, input.name, input.array));
    }
    return check_apart(name, array, "out", out);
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
          status = check_apart(stored.name, stored.array, other.name, other.array);
        }
      });
    }
    ++position;
  });
  return status;
}

}  // namespace tilewright::detail
