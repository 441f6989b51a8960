#pragma once

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

// Size limits that several operators share. docs/limits.md lists every limit.

namespace tilewright::detail {

/// The most elements in an array, and the farthest that one of its axes may reach. It is far above
/// any real array's, and leaves room to compute addresses without overflow.
inline constexpr Index max_elements = Index{1} << 52;

/// The largest head size. A head of this size still fits on the stack as f32.
inline constexpr Index most_head_size = 8192;

/// The most experts in a layer, or chosen by one token. Tables have an entry for each expert.
inline constexpr Index most_experts = Index{1} << 16;

inline Status check_expert_count(std::string_view name, Index count) {
  if (count <= most_experts) return {};
  return invalid_value(name, " has ", count, " experts; it must have at most ", most_experts);
}

}  // namespace tilewright::detail
