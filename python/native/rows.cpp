// The norms and RoPE. tilewright._ops.rows is their front.

#include <nanobind/stl/vector.h>

#include "cache.hpp"
#include "module.hpp"
#include "tilewright/ops/norm.hpp"

namespace tilewright::python {
namespace {

nb::object normalize(nb::handle x, nb::handle norm, nb::handle residual, nb::handle residual_out,
                     nb::handle out, nb::handle out_dtype) {
  Call call;
  const AnyArray input = call.array(x, "x");
  const Norm given = *call.norm(norm);
  const ArrayLayout shape = contiguous_like(input.layout());
  const auto run = [&](const std::optional<ops::Residual>& added) {
    return Output(x, input.dtype(), shape, out, out_dtype).fill([&](const AnyOutput& result) {
      return ops::normalize(input, given, result, added);
    });
  };
  if (residual.is_none()) {
    if (!residual_out.is_none()) raise(invalid_value("residual_out is given, but residual is not"));
    return run(std::nullopt);
  }
  const AnyArray values = call.array(residual, "residual");
  Output sum(x, values.dtype(), shape, residual_out, nb::none(), Kinds::floats, "residual_out");
  const nb::object result = run(ops::Residual{values, sum.view()});
  return nb::make_tuple(result, std::move(sum).result());
}

nb::object rope(nb::handle x, const nb::tuple& rotation, nb::handle out, nb::handle out_dtype) {
  Call call;
  const AnyArray input = call.array(x, "x");
  const ops::Rope given = rope_of(call, rotation);
  return Output(x, input.dtype(), contiguous_like(input.layout()), out, out_dtype)
      .fill([&](const AnyOutput& result) { return ops::rope(input, given, result); });
}

nb::object rope_table(nb::handle positions, const std::vector<double>& frequencies, double scale) {
  const Index rows = integer_argument(positions, "positions");
  if (rows < 0) raise(invalid_value("positions is ", rows, "; it must be at least 0"));
  BorrowedArray table =
      new_array(nb::none(), ArrayLayout(std::array{rows, 2 * std::ssize(frequencies)}), DType::f32);
  check(without_gil([&] { return ops::rope_table(frequencies, table.view, scale); }));
  return std::move(table.owner);
}

}  // namespace

void bind_rows(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("_normalize", &normalize, any, any, any, any, any, any);
  module.def("_rope", &rope, any, any, any, any);
  module.def("_rope_table", &rope_table, any, any, any);
}

}  // namespace tilewright::python
