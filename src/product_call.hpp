#pragma once

#include "tilewright/device/checks.hpp"
#include "tilewright/epilogue/program.hpp"

namespace tilewright::ops::detail {

/// The arrays of one product that have the result's rows, reshaped together from the form in which
/// the caller gave them to the one in which a Gemm takes them.
struct ProductCall {
  AnyArray a;
  AnyOutput out;
  epilogue::Program program;

  ProductCall(const AnyArray& left, const AnyOutput& result) : a(left), out(result) {}

  /// Checks the arrays in the caller's own shapes, so that errors speak of those.
  Status check(const ArrayLayout& result_shape) const {
    TILEWRIGHT_TRY(tilewright::detail::check_array("out", out));
    if (out.layout().rank() != result_shape.rank() ||
        !tilewright::detail::same_shape(out.layout(), result_shape)) {
      return invalid_value("out has shape ", out.layout().shape_text(), "; it must be ",
                           result_shape.shape_text());
    }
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
      if (!all_fold) return;

      const auto fold = [&](const ArrayLayout& layout) {
        ArrayLayout folded = layout.without_axis(2);
        folded.set(1, layout.extent(1) * layout.extent(2), layout.stride(rows == 1 ? 2 : 1));
        return folded;
      };
      a = a.with_layout(fold(a.layout()));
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
