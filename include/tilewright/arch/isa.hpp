#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tilewright/core/status.hpp"

namespace tilewright {

/// Instruction sets. Add new ones at the end: `<` orders them by `rising_isas`, not by value. A cap
/// admits every set that does not come after it in that order.
enum class Isa : std::uint8_t {
  portable,
  neon,
  avx2,
  avx512,
  avx512_bf16,
  neon_dot,
  neon_i8mm,
  neon_bf16,
  avx_vnni,
  avx512_vnni,
  amx
};

namespace detail {

struct NamedIsa {
  Isa isa;
  std::string_view name;
};

inline constexpr std::array<NamedIsa, 11> rising_isas{{{Isa::portable, "portable"},
                                                       {Isa::neon, "neon"},
                                                       {Isa::neon_dot, "neon_dot"},
                                                       {Isa::neon_i8mm, "neon_i8mm"},
                                                       {Isa::neon_bf16, "neon_bf16"},
                                                       {Isa::avx2, "avx2"},
                                                       {Isa::avx_vnni, "avx_vnni"},
                                                       {Isa::avx512, "avx512"},
                                                       {Isa::avx512_vnni, "avx512_vnni"},
                                                       {Isa::avx512_bf16, "avx512_bf16"},
                                                       {Isa::amx, "amx"}}};

constexpr std::size_t rank_of(Isa isa) {
  std::size_t rank = 0;
  while (rank + 1 < rising_isas.size() && rising_isas[rank].isa != isa) ++rank;
  return rank;
}

}  // namespace detail

// Each operator is defined, because a <=> would not replace the enum's built-in comparisons.
constexpr bool operator<(Isa x, Isa y) { return detail::rank_of(x) < detail::rank_of(y); }
constexpr bool operator>(Isa x, Isa y) { return y < x; }
constexpr bool operator<=(Isa x, Isa y) { return !(y < x); }
constexpr bool operator>=(Isa x, Isa y) { return !(x < y); }

constexpr std::string_view name_of(Isa isa) {
  return detail::rising_isas[detail::rank_of(isa)].name;
}

/// Returns the Isa called `name`. `source` tells an error message where the name came from.
inline Result<Isa> parse_isa(std::string_view name, std::string_view source = "isa") {
  std::string known;
  for (const auto& [isa, own_name] : detail::rising_isas) {
    if (name == own_name) return isa;
    known.append(known.empty() ? "" : ", ").append(own_name);
  }
  return invalid_value(source, " is '", name, "'; it must be one of ", known);
}

}  // namespace tilewright
