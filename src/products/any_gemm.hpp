#pragma once

#include "tilewright/ops/grouped_matmul.hpp"

// tw::Gemm for operands whose types are known at run time. Where there are two B operands, they
// must have the same type.

namespace tilewright::ops::detail {

using Left = tilewright::detail::Prologued<void>;

Status any_gemm(const Left& a, const AnyArray& b, const AnyArray* second_b, const AnyOutput& out,
                const epilogue::Program& program, const Execution& execution);

Status any_gemm(const Left& a, const Weights& b, const Weights* second_b, const AnyOutput& out,
                const epilogue::Program& program, const Execution& execution);

/// Multiplies matrices of bytes. With an `out` of i32, `program` must do nothing but add up to two
/// arrays of i32.
Status integer_gemm(const AnyArray& a, const AnyArray& b, const AnyArray* second_b,
                    const AnyOutput& out, const epilogue::Program& program,
                    const Execution& execution);

Status quantized_gemm(const Left& a, const QuantizedWeights& b, const QuantizedWeights* second_b,
                      const AnyOutput& out, const epilogue::Program& program,
                      const Execution& execution);

Status quantized_gemm(const QuantizedActivations& a, const QuantizedWeights& b,
                      const QuantizedWeights* second_b, const AnyOutput& out,
                      const epilogue::Program& program, const Execution& execution);

/// Runs a grouped product. `ends` divides the rows if `b` is a batch, and otherwise the depth.
Status any_grouped_gemm(const AnyArray& a, const AnyArray& b, std::span<const Index> ends,
                        const AnyOutput& out, const epilogue::Program& program,
                        const Execution& execution);

/// Requires at least one product, and that all have the first's types.
Status any_grouped_gemm(std::span<const MatrixProduct> products, const epilogue::Program& program,
                        const Execution& execution);

}  // namespace tilewright::ops::detail
