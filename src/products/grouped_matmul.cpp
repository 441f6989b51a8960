#include "tilewright/ops/grouped_matmul.hpp"

#include "any_gemm.hpp"
#include "program_builder.hpp"

namespace tilewright::ops {
namespace {

Status check_types(const AnyArray& a, const AnyArray& b, const AnyArray& out) {
  using tilewright::detail::Kinds;
  TILEWRIGHT_TRY(check_type("a", a.dtype(), Kinds::floats));
  TILEWRIGHT_TRY(check_type("b", b.dtype(), Kinds::floats));
  return check_type("out", out.dtype(), Kinds::floats);
}

Status build(epilogue::Program& program, const GroupedOptions& options,
             std::optional<Index> groups) {
  std::optional<AnyArray> bias = options.bias;
  if (bias && bias->layout().rank() > 1) {
    if (bias->layout().rank() > 2 || bias->rows() != groups) {
      return invalid_value("bias has shape ", bias->layout().shape_text(),
                           "; it must be [N], or have a row for each of offs");
    }
    bias = bias->with_layout(bias->layout().with_axis(1));
  }
  detail::ProgramBuilder builder(program);
  builder.add_array("bias", bias);
  builder.activate(options.activation);
  builder.finish_with(options.epilogue);
  return {};
}

}  // namespace

Result<ArrayLayout> grouped_matmul_shape(const ArrayLayout& a, const ArrayLayout& b, Index groups) {
  if (a.rank() != 2 || (b.rank() != 2 && b.rank() != 3) || a.extent(0) != b.extent(1)) {
    return invalid_value("a has shape ", a.shape_text(), " and b has shape ", b.shape_text(),
                         "; they must be [T, K] and [G, K, N], or [M, T] and [T, N]");
  }
  if (b.rank() == 3) return ArrayLayout(std::array{a.extent(1), b.extent(0)});
  return ArrayLayout(std::array{groups, a.extent(1), b.extent(0)});
}

Status grouped_matmul(const AnyArray& a, const AnyArray& b, std::span<const Index> offs,
                      const AnyOutput& out, const GroupedOptions& options) {
  TILEWRIGHT_TRY(grouped_matmul_shape(a.layout(), b.layout(), std::ssize(offs)).status());
  TILEWRIGHT_TRY(check_types(a, b, out));
  epilogue::Program program;
  TILEWRIGHT_TRY(build(program, options, std::ssize(offs)));
  return detail::any_grouped_gemm(a, b, offs, out, program, options.execution);
}

Status grouped_matmul(std::span<const MatrixProduct> products, const GroupedOptions& options) {
  for (const MatrixProduct& product : products) {
    const auto check = [&](std::string_view name, const AnyArray& own, const AnyArray& first) {
      if (own.dtype() == first.dtype()) return Status();
      return invalid_type(name, " of product ", &product - products.data(), " is ",
                          name_of(own.dtype()), "; it must be ", name_of(first.dtype()),
                          " as the first is");
    };
    TILEWRIGHT_TRY(check_types(product.a, product.b, product.out));
    TILEWRIGHT_TRY(check("a", product.a, products.front().a));
    TILEWRIGHT_TRY(check("b", product.b, products.front().b));
  }
  epilogue::Program program;
  TILEWRIGHT_TRY(build(program, options, std::nullopt));
  return products.empty() ? Status()
                          : detail::any_grouped_gemm(products, program, options.execution);
}

}  // namespace tilewright::ops
