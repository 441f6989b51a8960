#pragma once

#include <optional>

#include "tilewright/core/array.hpp"

namespace tilewright {

/// A non-owning view of keys or values, with optional scales.
struct ScaledArray {
  AnyArray values;

  /// One float multiplier per row, as quantised values need. The scales must broadcast to the shape
  /// of `values` with its last size set to 1.
  std::optional<AnyArray> scales{};

  ScaledArray() = default;

  template <std::convertible_to<AnyArray> Values>
  ScaledArray(const Values& stored, const std::optional<AnyArray>& row_scales = std::nullopt)
      : values(stored), scales(row_scales) {}
};

}  // namespace tilewright
