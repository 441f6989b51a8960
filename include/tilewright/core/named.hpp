#pragma once

#include <cstddef>
#include <span>

#include "tilewright/core/status.hpp"

// Lists of parts that are chosen between, by name or by the planner.

namespace tilewright::detail {

template <class Part>
inline constexpr Part default_part{};

/// The position of the part called `name`, or -1 for "auto". An error calls the parts `kind`.
template <class Part>
Result<int> find_named(std::span<const Part> parts, std::string_view name, std::string_view kind) {
  if (name == "auto") return -1;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].name() == name) return static_cast<int>(i);
  }
  std::string known = "auto";
  for (const Part& part : parts) known.append(", ").append(part.name());
  return invalid_value(kind, " is '", name, "'; it must be one of ", known);
}

}  // namespace tilewright::detail
