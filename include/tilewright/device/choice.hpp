#pragma once

#include <optional>
#include <string_view>

#include "tilewright/schedule/swizzle.hpp"

namespace tilewright {

/// What the caller decides in the planner's place. It changes the speed, and the result only by
/// rounding.
struct Choice {
  /// The names of parts that the composition has. They are borrowed.
  std::string_view pipeline = "auto";
  std::string_view schedule = "auto";

  /// An output block and the depth of its K steps. With one, every thread is used that gets work.
  std::optional<GemmShape> block{};

  std::optional<RuntimeSwizzle> swizzle{};

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};

  /// For a pipeline that has a ring.
  std::optional<Index> stages{};

  friend bool operator==(const Choice&, const Choice&) = default;
};

}  // namespace tilewright
