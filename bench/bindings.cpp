// What `tilewright bench` needs in native code. The loops keep the interpreter's time out of short
// calls, for us and for the peers alike.

#include <nanobind/stl/array.h>

#include "arrays.hpp"
#include "lambda_gemm.hpp"
#include "module.hpp"
#include "probes.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::python {
namespace {

/// Enough for sgemm_, whose arguments are all pointers.
using Words = std::array<std::uintptr_t, 13>;

/// On x86-64 and AArch64, a function that takes fewer integers or pointers ignores the rest.
void repeat_c_call(std::uintptr_t address, const Words& words, Index count) {
  for (Index i = 0; i < count; ++i) {
    std::apply([&](auto... word) { std::bit_cast<void (*)(decltype(word)...)>(address)(word...); },
               words);
  }
}

void repeat_matmul(nb::handle a, nb::handle b, nb::handle out, Index count) {
  const AnyArray left = borrow(a, "a").view;
  const AnyArray right = borrow(b, "b").view;
  const AnyOutput result = borrow(out, "out", Access::write).view;
  for (Index i = 0; i < count; ++i) check(ops::matmul(left, right, result));
}

Array<f32> floats(nb::handle object, Access access = Access::read) {
  const AnyOutput view = borrow(object, "an operand", access).view;
  if (view.dtype() != DType::f32)
    raise(invalid_type("an operand is ", name_of(view.dtype()), "; it must be f32"));
  return view.as<f32>();
}

}  // namespace

void bind_benchmarks(nb::module_& module) {
  module.def("_repeat_c_call", &repeat_c_call);
  module.def("_repeat_matmul", &repeat_matmul);
  module.def("_multiply_at_peak", [](nb::handle dtype, Index rounds, nb::handle isa) {
    const Isa cap = unwrap(parse_isa(string_argument(isa, "isa")));
    return unwrap(
        bench::multiply_at_peak(parse_dtype(dtype, "dtype", Kinds::floats_or_bytes), rounds, cap));
  });
  module.def("_read_at_peak", [](nb::handle memory, Index streams, Index distance, Index passes) {
    const Array<f32> array = floats(memory);
    check(bench::read_at_peak({array.data(), static_cast<std::size_t>(array.columns())}, streams,
                              distance, passes));
  });
  module.def("_lambda_gemm", [](nb::handle a, nb::handle b, nb::handle bias, nb::handle residual,
                                nb::handle out, bool with_callback) {
    check(bench::lambda_gemm(floats(a), floats(b), floats(bias), floats(residual),
                             floats(out, Access::write), with_callback));
  });
}

}  // namespace tilewright::python
