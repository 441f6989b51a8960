#include "tilewright/ops/matmul.hpp"

#include "any_gemm.hpp"
#include "integer_range.hpp"
#include "product_call.hpp"
#include "program_builder.hpp"

namespace tilewright::ops {
namespace {

using detail::activation_names;
using detail::check_rank;
using detail::ProgramBuilder;
using tilewright::detail::check_array;
using tilewright::detail::Kinds;

Status check_types(const AnyArray& a, const AnyArray& b, DType out, const MatmulOptions& options) {
  TILEWRIGHT_TRY(check_array("a", a, Kinds::floats_or_bytes));
  if (is_element(a.dtype()) && is_element(b.dtype())) return check_type("out", out, Kinds::floats);
  if (!is_byte(a.dtype()) || !is_byte(b.dtype())) {
    return invalid_type(
        "a is ", name_of(a.dtype()), " and b is ", name_of(b.dtype()),
        "; both must be floats, or both i8 or u8. For quantised weights, use linear");
  }
  if (out != DType::i32 || matmul_dtype(a.dtype(), options) == out) return {};
  return invalid_type(
      "out is i32, which is exact, so only a c and a bias of i32 can be added; for other terms it "
      "must be a float, i8 or u8");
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
  return tilewright::detail::contiguous_layout(rank - missing, [&](int axis) {
    if (axis == 0 && b.rank() > 1) return b.extent(0);
    axis += missing;
    return axis == 1 || a.extent(axis) != 1 ? a.extent(axis) : b.extent(axis);
  });
}

DType matmul_dtype(DType a, const MatmulOptions& options) {
  if (!is_byte(a)) return a;
  const bool exact_c =
      !options.c || options.beta == 0 || (options.beta == 1 && options.c->dtype() == DType::i32);
  const bool exact_bias = !options.bias || options.bias->dtype() == DType::i32;
  const bool only_sums = options.alpha == 1 && options.activation == Activation::none &&
                         options.epilogue == nullptr && !options.second_b;
  return exact_c && exact_bias && only_sums ? DType::i32 : DType::f32;
}

Status matmul(const AnyArray& a, const AnyArray& b, const AnyOutput& out,
              const MatmulOptions& options) {
  const Result<ArrayLayout> shape = matmul_shape(a.layout(), b.layout());
  TILEWRIGHT_TRY(shape.status());
  TILEWRIGHT_TRY(check_types(a, b, out.dtype(), options));
  std::optional<AnyArray> second_b = options.second_b;
  if (second_b) {
    TILEWRIGHT_TRY(detail::check_pair("b", name_of(b.dtype()), b.layout(),
                                      name_of(second_b->dtype()), second_b->layout()));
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
  const AnyArray* const second = second_b ? &*second_b : nullptr;
  if (is_byte(a.dtype())) {
    const Context& context = options.execution.context;
    TILEWRIGHT_TRY(detail::check_sums_fit(a, b, context));
    if (second_b) TILEWRIGHT_TRY(detail::check_sums_fit(a, *options.second_b, context));
    return detail::integer_gemm(call.a, as_matrix(b), second, call.out, call.program,
                                options.execution);
  }
  return detail::any_gemm({call.a, {}}, as_matrix(b), second, call.out, call.program,
                          options.execution);
}

}  // namespace tilewright::ops
