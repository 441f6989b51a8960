#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "tilewright/core/status.hpp"

// Helpers for lists of parts, from which one is chosen by name or by the planner.

namespace tilewright {

/// A policy or schedule in a OneOf that the planner leaves out, unless a Choice names it.
template <class Part>
struct OnRequest : Part {
  static constexpr bool on_request = true;
};

namespace detail {

constexpr char upper(char letter) {
  return letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter;
}

/// Compares two names, ignoring case.
constexpr bool same_name(std::string_view x, std::string_view y) {
  return std::ranges::equal(x, y, {}, upper, upper);
}

template <class... Parts>
inline constexpr bool have_distinct_names = [] {
  const std::array<std::string_view, sizeof...(Parts)> names{Parts::name...};
  return ((std::count(names.begin(), names.end(), Parts::name) == 1) && ...);
}();

template <class Part>
inline constexpr Part default_part{};

/// Returns the position of the part called `name`, or -1 for "auto". Errors name it as `kind`.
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

}  // namespace detail
}  // namespace tilewright
