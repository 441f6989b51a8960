#pragma once

#include "tilewright/core/element.hpp"
#include "tilewright/core/tensor.hpp"

namespace tilewright::detail {

/// c = alpha × a × b + beta × c, by BLAS's rules: `c` is not read if beta is 0, nor `a` and `b` if
/// alpha is. BLAS has no way to report a failure, so this has none: what the ready operator cannot
/// do, for want of memory or because of a bad setting, a plain loop does.
void blas_product(f32 alpha, const Matrix<const f32>& a, const Matrix<const f32>& b, f32 beta,
                  const Matrix<f32>& c) noexcept;

}  // namespace tilewright::detail
