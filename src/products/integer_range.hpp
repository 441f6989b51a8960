#pragma once

#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops::detail {

/// Refuses a product of bytes that has a sum beyond i32. Only a K of over 33025 can have one, and
/// then this takes as long as the product. The operands must have been checked, as `matmul`'s.
Status check_sums_fit(const AnyArray& a, const AnyArray& b, const Context& context);

}  // namespace tilewright::ops::detail
