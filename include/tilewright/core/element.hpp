#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "tilewright/core/index.hpp"

namespace tilewright {

using f32 = float;

/// bfloat16: the upper half of an f32. Conversion rounds to nearest, ties to even.
struct bf16 {
  std::uint16_t bits;

  bf16() = default;
  constexpr explicit bf16(f32 value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}
  constexpr explicit operator f32() const { return std::bit_cast<f32>(std::uint32_t{bits} << 16); }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t word) {
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    const std::uint32_t rounded = is_nan ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1);
    return static_cast<std::uint16_t>(rounded >> 16);
  }
};

/// IEEE 754 binary16. Conversion rounds to nearest, ties to even.
struct f16 {
  std::uint16_t bits;

  f16() = default;
  constexpr explicit f16(f32 value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}

  constexpr explicit operator f32() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    std::uint32_t word = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * rebias : rebias);
    if (magnitude < 0x400) word = std::bit_cast<std::uint32_t>(f32(magnitude) * 0x1p-24F);
    return std::bit_cast<f32>(word | (bits & 0x8000U) << 16);
  }

 private:
  static constexpr std::uint32_t rebias = (127 - 15) << 23;

  static constexpr std::uint16_t narrow(std::uint32_t word) {
    return static_cast<std::uint16_t>((word >> 16 & 0x8000) | narrow_magnitude(word & 0x7fffffff));
  }

  static constexpr std::uint32_t narrow_magnitude(std::uint32_t word) {
    if (word > 0x7f800000) return 0x7e00 | (word >> 13 & 0x3ff);
    if (word >= std::bit_cast<std::uint32_t>(65520.0F)) return 0x7c00;
    if (word >= std::bit_cast<std::uint32_t>(0x1p-14F)) {
      return (word - rebias + 0xfff + (word >> 13 & 1)) >> 13;
    }
    // The last place of 0.5 is the subnormals' spacing, so this addition does the rounding.
    return std::bit_cast<std::uint32_t>(std::bit_cast<f32>(word) + 0.5F) & 0x7ff;
  }
};

template <class T>
concept Element = std::same_as<T, f32> || std::same_as<T, f16> || std::same_as<T, bf16>;

/// An element type as a run-time value.
enum class DType : std::uint8_t { f32, f16, bf16 };

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, f32>   ? DType::f32
                                  : std::same_as<T, f16> ? DType::f16
                                                         : DType::bf16;

/// Calls `function` with a zero of the type that `dtype` names.
template <class Function>
constexpr decltype(auto) with_element(DType dtype, const Function& function) {
  if (dtype == DType::f32) return function(f32{});
  if (dtype == DType::f16) return function(f16{});
  return function(bf16{});
}

constexpr Index element_bytes(DType dtype) {
  return with_element(dtype, []<class T>(T) { return bytes_of<T>; });
}

constexpr std::string_view name_of(DType dtype) {
  return dtype == DType::f32 ? "f32" : dtype == DType::f16 ? "f16" : "bf16";
}

/// Reads one element from an address of any alignment.
template <Element T>
f32 read_element(const T* address) {
  T value;
  std::memcpy(&value, static_cast<const void*>(address), sizeof value);
  return static_cast<f32>(value);
}

/// Writes one element to an address of any alignment.
template <Element T>
void write_element(T* address, f32 value) {
  const T rounded(value);
  std::memcpy(static_cast<void*>(address), &rounded, sizeof rounded);
}

}  // namespace tilewright
