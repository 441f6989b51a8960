#include "tilewright/ops/matmul.hpp"

#include "any_gemm.hpp"
#include "product_call.hpp"
#include "program_builder.hpp"

namespace tilewright::ops {
namespace {

using detail::activation_names;
using detail::ProgramBuilder;
using tilewright::detail::check_apart;
using tilewright::detail::check_array;

/// Contiguous, with the extents that `extent(axis)` gives.
template <class Extent>
ArrayLayout contiguous(int rank, const Extent& extent) {
  std::array<Index, max_rank> shape{};
  const auto used = std::span(shape).first(static_cast<std::size_t>(rank));
  for (Index& size : used) size = extent(--rank);
  return ArrayLayout(used);
}

Status check_rank(std::string_view name, const ArrayLayout& layout) {
  if (layout.rank() >= 1 && layout.well_formed()) return {};
  return invalid_value(name, " has ", layout.rank(), " dimensions; it must have from 1 to ",
                       max_rank, ", and one stride for each");
}

Status check_pair(std::string_view name, DType first_type, const ArrayLayout& first,
                  DType second_type, const ArrayLayout& second) {
  if (first_type != second_type) {
    return invalid_type("the second ", name, " is ", name_of(second_type), "; it must be ",
                        name_of(first_type), " as the first is");
  }
  if (first.rank() != second.rank() || !tilewright::detail::same_shape(first, second)) {
    return invalid_value("the second ", name, " has shape ", second.shape_text(),
                         "; it must have the first's, ", first.shape_text());
  }
  return {};
}

AnyArray as_matrix(const AnyArray& b) {
  return b.layout().rank() == 1 ? b.with_layout(b.layout().with_axis(0)) : b;
}

}  // namespace

Result<Activation> parse_activation(std::string_view name) {
  for (std::size_t i = 0; i < activation_names.size(); ++i) {
    if (name == activation_names[i]) return static_cast<Activation>(i + 1);
  }
  std::string known;
  for (const std::string_view other : activation_names)
    known.append(known.empty() ? "" : ", ").append(other);
  return invalid_value("activation is '", name, "'; it must be one of ", known);
}

Result<ArrayLayout> matmul_shape(const ArrayLayout& a, const ArrayLayout& b) {
  TILEWRIGHT_TRY(check_rank("a", a));
  TILEWRIGHT_TRY(check_rank("b", b));
  const Index depth = b.extent(b.rank() == 1 ? 0 : 1);
  if (depth != a.extent(0)) {
    return invalid_value("a has shape ", a.shape_text(), " and b has shape ", b.shape_text(),
                         "; their inner sizes, ", a.extent(0), " and ", depth, ", must be equal");
  }
  const int rank = std::max({a.rank(), b.rank(), 2});
  for (int axis = 2; axis < rank; ++axis) {
    if (a.extent(axis) != b.extent(axis) && a.extent(axis) != 1 && b.extent(axis) != 1) {
      return invalid_value("a has shape ", a.shape_text(), " and b has shape ", b.shape_text(),
                           "; their batch sizes must be equal or 1");
    }
  }
  // A vector operand has no axis in the result.
  const int missing = static_cast<int>(a.rank() == 1) + static_cast<int>(b.rank() == 1);
  return contiguous(rank - missing, [&](int axis) {
    if (axis == 0 && b.rank() > 1) return b.extent(0);
    axis += missing;
    return axis == 1 || a.extent(axis) != 1 ? a.extent(axis) : b.extent(axis);
  });
}

Status matmul(const AnyArray& a, const AnyArray& b, const AnyOutput& out,
              const MatmulOptions& options) {
  const Result<ArrayLayout> shape = matmul_shape(a.layout(), b.layout());
  TILEWRIGHT_TRY(shape.status());
  TILEWRIGHT_TRY(check_array("a", a));
  std::optional<AnyArray> second_b = options.second_b;
  if (second_b) {
    TILEWRIGHT_TRY(check_pair("b", b.dtype(), b.layout(), second_b->dtype(), second_b->layout()));
    second_b = as_matrix(*second_b);
  }

  detail::ProductCall call(a, out);
  ProgramBuilder builder(call.program);
  builder.scale(options.alpha);
  builder.add_array("c", options.c, options.beta);
  builder.add_array("bias", options.bias);
  builder.activate(options.activation);
  builder.finish_with(options.epilogue);
  TILEWRIGHT_TRY(call.check(*shape));
  if (options.c) TILEWRIGHT_TRY(tilewright::detail::check_operand_shape({"c", *options.c}, *shape));

  if (b.layout().rank() == 1) call.restore_axis(0);
  if (a.layout().rank() == 1) call.restore_axis(1);
  if (b.layout().rank() <= 2) call.fold_batches();
  return detail::any_gemm(call.a, as_matrix(b), second_b ? &*second_b : nullptr, call.out,
                          call.program, options.execution);
}

Result<ArrayLayout> linear_shape(const ArrayLayout& x, const ArrayLayout& w) {
  TILEWRIGHT_TRY(check_rank("x", x));
  if (w.rank() != 2) return invalid_value("w has shape ", w.shape_text(), "; it must be [N, K]");
  if (x.extent(0) != w.extent(0)) {
    return invalid_value("x has shape ", x.shape_text(), " and w has shape ", w.shape_text(),
                         "; their last sizes, ", x.extent(0), " and ", w.extent(0),
                         ", must be equal");
  }
  return contiguous(x.rank(), [&](int axis) { return axis == 0 ? w.extent(1) : x.extent(axis); });
}

Status linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
              const LinearOptions& options) {
  const Result<ArrayLayout> shape = linear_shape(x.layout(), w.layout());
  TILEWRIGHT_TRY(shape.status());
  TILEWRIGHT_TRY(check_array("x", x));
  const std::optional<LinearWeights>& second = options.second_w;
  if (second) {
    TILEWRIGHT_TRY(check_pair("w", w.dtype(), w.layout(), second->dtype(), second->layout()));
    if ((second->packed() == nullptr) != (w.packed() == nullptr)) {
      return invalid_type("one w is packed and the other is not; pack both or neither");
    }
  }

  detail::ProductCall call(x, out);
  ProgramBuilder builder(call.program);
  builder.add_array("bias", options.bias);
  builder.activate(options.activation);
  builder.add_array("residual", options.residual);
  builder.finish_with(options.epilogue);
  TILEWRIGHT_TRY(call.check(*shape));
  TILEWRIGHT_TRY(check_apart("out", out, "x", x));

  if (x.layout().rank() == 1) call.restore_axis(1);
  call.fold_batches();
  if (w.packed() != nullptr) {
    return detail::any_gemm(call.a, *w.packed(), second ? second->packed() : nullptr, call.out,
                            call.program, options.execution);
  }
  TILEWRIGHT_TRY(check_array("w", w.plain()));
  TILEWRIGHT_TRY(check_apart("out", out, "w", w.plain()));
  const AnyArray second_b = second ? second->plain().transposed() : AnyArray();
  return detail::any_gemm(call.a, w.plain().transposed(), second ? &second_b : nullptr, call.out,
                          call.program, options.execution);
}

}  // namespace tilewright::ops
