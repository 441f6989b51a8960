#pragma once

#include <string>

#include "tilewright/core/element.hpp"
#include "tilewright/core/index.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::detail {

/// What the trace records about one call. An operator with several products gives the shape of its
/// first.
struct CallFacts {
  std::string_view name;
  GemmShape shape;
  Index matrices;
  std::string_view a;
  std::string_view b;
  std::string_view pipeline;
  std::string_view schedule;
  double operations;
  double bytes;
  const Timeline* link = nullptr;  ///< The timeline of transfers between hosts, if any.
  std::string_view isa{};

  /// The narrowest type that it multiplies, which decides which unit's peak rate bounds it.
  DType multiplied = DType::f32;

  /// Whether the operations and bytes are upper bounds, and the workers count what they really do.
  bool is_counted = false;

  /// Scales the operations and bytes down to the `counted` operations that the workers really did.
  void keep(double counted) {
    if (!is_counted || counted >= operations) return;
    bytes *= counted / operations;
    operations = counted;
  }

  /// Returns the facts as the members of a JSON object, without the braces.
  [[gnu::cold, gnu::noinline]] std::string json(Index workers) const {
    std::string text;
    const auto word = [&](const char* key, std::string_view value) {
      text.append("\"").append(key).append("\":\"").append(value).append("\",");
    };
    const auto number = [&](const char* key, auto value) {
      text.append("\"").append(key).append("\":");
      text.append(std::to_string(static_cast<Index>(value))).append(",");
    };
    number("m", shape.m);
    number("n", shape.n);
    number("k", shape.k);
    number("matrices", matrices);
    word("a", a);
    word("b", b);
    word("isa", isa);
    word("multiplied", name_of(multiplied));
    word("pipeline", pipeline);
    word("schedule", schedule);
    number("workers", workers);
    number("operations", operations);
    number("bytes", bytes);
    text.pop_back();
    return text;
  }
};

}  // namespace tilewright::detail
