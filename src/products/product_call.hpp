#pragma once

#include "tilewright/epilogue/checks.hpp"
#include "tilewright/epilogue/program.hpp"

namespace tilewright::ops::detail {

inline Status check_rank(std::string_view name, const ArrayLayout& layout) {
  if (layout.rank() >= 1 && layout.well_formed()) return {};
  return invalid_value(name, " has ", layout.rank(), " dimensions; it must have from 1 to ",
                       max_rank, ", and one stride for each");
}

inline Status check_pair(std::string_view name, std::string_view first_type,
                         const ArrayLayout& first, std::string_view second_type,
                         const ArrayLayout& second) {
  if (first_type != second_type)
    return invalid_type("the second ", name, " is ", second_type, "; it must be ", first_type,
                        " as the first is");
  if (first.rank() != second.rank() || !tilewright::detail::same_shape(first, second)) {
    return invalid_value("the second ", name, " has shape ", second.shape_text(),
                         "; it must have the first's, ", first.shape_text());
  }
  return {};
}

/// The arrays of one product that have the result's rows, reshaped together from the form in which
/// the caller gave them to the one in which a Gemm takes them.
struct ProductCall {
  AnyArray a;
  std::array<std::optional<AnyArray>, 2> beside_a;  ///< The scales and zero points of `a`.
  AnyOutput out;
  epilogue::Program program;

  ProductCall(const AnyArray& left, const AnyOutput& result) : a(left), out(result) {}

  /// Checks the arrays in the caller's own shapes, so that errors speak of those.
  Status check(const ArrayLayout& result_shape) const {
    TILEWRIGHT_TRY(tilewright::detail::check_shaped("out", out, result_shape,
                                                    tilewright::detail::Kinds::numbers));
    for (const epilogue::Operand& operand : program.operands()) {
      TILEWRIGHT_TRY(tilewright::detail::check_operand_shape(operand, out.layout()));
    }
    return {};
  }

  /// Puts back the axis of the result that a vector operand left out.
  void restore_axis(int axis) {
    change_result_layouts([&](const ArrayLayout& layout) { return layout.with_axis(axis); });
  }

  /// Makes a batch that shares one B into one tall product, as far as the strides allow, so that B
  /// is read once and not once for each matrix.
  void fold_batches() {
    while (out.layout().rank() > 2) {
      const Index rows = out.rows();
      const Index matrices = out.layout().extent(2);
      const auto folds = [&](const AnyArray& array) {
        return rows == 1 || matrices == 1 ||
               (array.layout().stride(2) == rows * array.layout().stride(1) &&
                (array.rows() == 1) == (array.layout().extent(2) == 1));
      };
      bool all_fold = folds(a) && folds(out);
      for (const epilogue::Operand& operand : program.operands()) all_fold &= folds(operand.array);
      for (const std::optional<AnyArray>& array : beside_a) all_fold &= !array || folds(*array);
      if (!all_fold) return;

      const auto fold = [&](const ArrayLayout& layout) {
        ArrayLayout folded = layout.without_axis(2);
        folded.set(1, layout.extent(1) * layout.extent(2), layout.stride(rows == 1 ? 2 : 1));
        return folded;
      };
      a = a.with_layout(fold(a.layout()));
      for (std::optional<AnyArray>& array : beside_a) {
        if (array) array = array->with_layout(fold(array->layout()));
      }
      change_result_layouts(fold);
    }
  }

 private:
  template <class Change>
  void change_result_layouts(const Change& change) {
    out = out.with_layout(change(out.layout()));
    program.change_layouts(change);
  }
};

}  // namespace tilewright::ops::detail
