#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tilewright/core/status.hpp"

namespace tilewright {

/// Instruction sets, in rising order: a cap admits those that do not come after it.
enum class Isa : std::uint8_t {
  portable,
  neon,
  neon_dot,
  neon_i8mm,
  neon_bf16,
  avx2,
  avx_vnni,
  avx512,
  avx512_vnni,
  avx512_bf16,
  amx
};

namespace detail {
inline constexpr std::array<std::string_view, 11> isa_names = {
    "portable", "neon",   "neon_dot",    "neon_i8mm",   "neon_bf16", "avx2",
    "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"};
}

constexpr std::string_view name_of(Isa isa) {
  return detail::isa_names[static_cast<std::size_t>(isa)];
}

/// The Isa called `name`. An error names `source` as where that came from.
inline Result<Isa> parse_isa(std::string_view name, std::string_view source = "isa") {
  std::string known;
  for (std::size_t i = 0; i < detail::isa_names.size(); ++i) {
    if (name == detail::isa_names[i]) return static_cast<Isa>(i);
    known.append(i == 0 ? "" : ", ").append(detail::isa_names[i]);
  }
  return invalid_value(source, " is '", name, "'; it must be one of ", known);
}

}  // namespace tilewright
