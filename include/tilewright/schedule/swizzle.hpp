#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright {

/// Whether a swizzle's bands are made of rows or of columns of blocks.
enum class Bands : std::uint8_t { rows, columns };

struct BlockCoordinate {
  Index row = 0;
  Index column = 0;

  friend constexpr bool operator==(const BlockCoordinate&, const BlockCoordinate&) = default;
};

/// An order of blocks that keeps consecutive blocks close in both operands, so that workers find
/// each other's data in the shared cache.
///
/// It walks bands that are `height` blocks thick: across a band first, then along it, and along the
/// next one backwards.
struct RuntimeSwizzle {
  Index height = 1;
  Bands direction = Bands::rows;

  Status check() const {
    if (height >= 1) return {};
    return invalid_value("the swizzle's height is ", height, "; it must be at least 1");
  }

  constexpr BlockCoordinate operator()(Index number, Index rows, Index columns) const {
    const bool of_rows = direction == Bands::rows;
    const Index breadth = of_rows ? rows : columns;
    const Index length = of_rows ? columns : rows;
    const Index full = std::min(height, breadth);

    const Index band = number / (full * length);
    const Index within = number % (full * length);
    const Index thickness = std::min(full, breadth - band * full);
    const Index across = band * full + within % thickness;
    const Index along = band % 2 == 0 ? within / thickness : length - 1 - within / thickness;
    return of_rows ? BlockCoordinate{across, along} : BlockCoordinate{along, across};
  }

  friend constexpr bool operator==(const RuntimeSwizzle&, const RuntimeSwizzle&) = default;
};

/// A RuntimeSwizzle that is fixed in a composition's type.
template <Index Height, Bands Direction = Bands::rows>
struct Swizzle {
  static_assert(Height >= 1, "A swizzle's bands must be at least one block high.");

  static constexpr RuntimeSwizzle value{Height, Direction};
};

/// Leaves the order to the planner.
struct AnySwizzle {
  static constexpr std::optional<RuntimeSwizzle> value{};
};

}  // namespace tilewright
