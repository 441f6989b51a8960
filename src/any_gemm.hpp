#pragma once

#include "tilewright/ops/matmul.hpp"

// tw::Gemm for operands whose types are known at run time. Where there are two B operands, they
// must have the same type.

namespace tilewright::ops::detail {

Status any_gemm(const AnyArray& a, const AnyArray& b, const AnyArray* second_b,
                const AnyOutput& out, const epilogue::Program& program, const Execution& execution);

Status any_gemm(const AnyArray& a, const Weights& b, const Weights* second_b, const AnyOutput& out,
                const epilogue::Program& program, const Execution& execution);

}  // namespace tilewright::ops::detail
