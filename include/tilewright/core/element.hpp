#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>
#include <type_traits>

#include "tilewright/core/float8.hpp"
#include "tilewright/core/index.hpp"

namespace tilewright {

using f32 = float;
using i8 = std::int8_t;
using u8 = std::uint8_t;
using i32 = std::int32_t;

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
    // One ulp of 0.5 equals the spacing of f16's subnormals, so this addition does the rounding.
    return std::bit_cast<std::uint32_t>(std::bit_cast<f32>(word) + 0.5F) & 0x7ff;
  }
};

/// The floating-point types that products take.
template <class T>
concept Element = std::same_as<T, f32> || std::same_as<T, f16> || std::same_as<T, bf16>;

template <class T>
concept Byte = std::same_as<T, i8> || std::same_as<T, u8>;

template <class T>
concept Integer = Byte<T> || std::same_as<T, i32>;

/// The types that an epilogue can read and write.
template <class T>
concept Number = Element<T> || Integer<T>;

/// The types that an Array can hold.
template <class T>
concept Stored = Number<T> || std::same_as<T, f8_e4m3> || std::same_as<T, f8_e5m2>;

/// An element type as a run-time value.
enum class DType : std::uint8_t { f32, f16, bf16, i8, u8, i32, f8_e4m3, f8_e5m2 };

namespace detail {

template <class T, class... Types>
constexpr std::uint8_t position_among() {
  constexpr std::array same{std::same_as<T, Types>...};
  return static_cast<std::uint8_t>(std::find(same.begin(), same.end(), true) - same.begin());
}

inline constexpr std::array<std::string_view, 8> dtype_names{"f32", "f16", "bf16",    "i8",
                                                             "u8",  "i32", "f8_e4m3", "f8_e5m2"};
inline constexpr std::array<Index, 8> dtype_bytes{4, 2, 2, 1, 1, 4, 1, 1};

}  // namespace detail

template <Stored T>
inline constexpr DType dtype_of{
    detail::position_among<T, f32, f16, bf16, i8, u8, i32, f8_e4m3, f8_e5m2>()};

constexpr bool is_element(DType dtype) { return dtype <= DType::bf16; }
constexpr bool is_byte(DType dtype) { return dtype == DType::i8 || dtype == DType::u8; }

/// Calls `function` with a zero of the Element that `dtype` names.
template <class Function>
constexpr decltype(auto) with_element(DType dtype, const Function& function) {
  if (dtype == DType::f32) return function(f32{});
  if (dtype == DType::f16) return function(f16{});
  return function(bf16{});
}

/// Calls `function` with a zero of the Number that `dtype` names.
template <class Function>
constexpr decltype(auto) with_number(DType dtype, const Function& function) {
  if (is_element(dtype)) return with_element(dtype, function);
  if (dtype == DType::i8) return function(i8{});
  if (dtype == DType::u8) return function(u8{});
  return function(i32{});
}

/// Calls `function` with a zero of the Stored type that `dtype` names.
template <class Function>
constexpr decltype(auto) with_stored(DType dtype, const Function& function) {
  if (dtype == DType::f8_e4m3) return function(f8_e4m3{});
  if (dtype == DType::f8_e5m2) return function(f8_e5m2{});
  return with_number(dtype, function);
}

constexpr Index element_bytes(DType dtype) {
  return detail::dtype_bytes[static_cast<std::size_t>(dtype)];
}

constexpr std::string_view name_of(DType dtype) {
  return detail::dtype_names[static_cast<std::size_t>(dtype)];
}

namespace detail {

template <class T>
T read_unaligned(const void* address) {
  T value;
  std::memcpy(static_cast<void*>(&value), address, sizeof value);
  return value;
}

template <class T>
void write_unaligned(void* address, const T& value) {
  std::memcpy(address, &value, sizeof value);
}

/// The lowest and highest values of T that f32 represents exactly.
template <Integer T>
inline constexpr f32 lowest_of = std::numeric_limits<T>::min();
template <Integer T>
inline constexpr f32 highest_of = sizeof(T) == 1 ? static_cast<f32>(std::numeric_limits<T>::max())
                                                 : 0x1.fffffep30F;

}  // namespace detail

/// Reads one element from an address of any alignment.
template <Stored T>
f32 read_element(const T* address) {
  return static_cast<f32>(detail::read_unaligned<T>(address));
}

/// Writes one element to an address of any alignment. An integer is rounded to nearest, ties to
/// even, and saturates; NaN becomes 0.
template <Stored T>
void write_element(T* address, f32 value) {
  if constexpr (Integer<T>) {
    value = std::isnan(value)
                ? 0
                : std::nearbyint(std::clamp(value, detail::lowest_of<T>, detail::highest_of<T>));
  }
  detail::write_unaligned(address, static_cast<T>(value));
}

}  // namespace tilewright
