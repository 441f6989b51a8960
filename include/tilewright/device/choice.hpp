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

  /// The size of an output block, and the depth of its K steps. If it is given, the planner uses
  /// every thread that can get work.
  std::optional<GemmShape> block{};

  std::optional<RuntimeSwizzle> swizzle{};

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};

  /// The number of stages, for a pipeline that has a ring of panels.
  std::optional<Index> stages{};

  friend bool operator==(const Choice&, const Choice&) = default;
};

}  // namespace tilewright
