#pragma once

#include <optional>

#include "tilewright/core/array.hpp"

namespace tilewright {

/// Keys or values. It owns nothing.
struct ScaledArray {
  AnyArray values;

  /// Floats that each row is multiplied by, as quantised ones need. They broadcast to the values'
  /// shape with 1 as its last size.
  std::optional<AnyArray> scales{};

  ScaledArray() = default;

  template <std::convertible_to<AnyArray> Values>
  ScaledArray(const Values& stored, const std::optional<AnyArray>& row_scales = std::nullopt)
      : values(stored), scales(row_scales) {}
};

}  // namespace tilewright
