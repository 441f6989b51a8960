#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstring>

#include "tilewright/core/compiler.hpp"
#include "tilewright/core/element.hpp"

// The requirements on a target's vector of f32 lanes, and generic operations built on them.
//
// Generic code is compiled for the baseline and calls operations that carry a `target` attribute.
// For that to be correct in unoptimised builds and fast in optimised ones, a vector
// - has a user-provided copy constructor, so that caller and callee both pass it through memory;
// - has a trivial default constructor, so that arrays of it can live in registers;
// - is never a constant at namespace scope, whose initialiser runs before the CPU is checked.

namespace tilewright::arch {

// NOLINTBEGIN(misc-redundant-expression)
template <class V>
concept Vector = requires(const V& v, f32* address, std::array<V, V::lanes>& square) {
  { V::splat(f32{}) } -> std::same_as<V>;

  // Loads and stores take f32, f16 and bf16, at any alignment. Loads may take 8-bit floats too.
  V::load(address);
  v.store(address);

  v + v, v - v, v *v, v / v;
  multiply_add(v, v, v);
  square_root(v);
  at_most(v, v), at_least(v, v);              // (x, bound); NaN in x stays NaN.
  if_less(v, v, v, v), if_equal(v, v, v, v);  // (x, y, then, otherwise)

  // These operate on the lanes' bits.
  v &v, v | v, v ^ v;
  v.template shift_left<1>(), v.template shift_right<1>();

  { sum_lanes(v) } -> std::same_as<f32>;
  V::transpose(square);
};
// NOLINTEND(misc-redundant-expression)

template <Vector V>
TILEWRIGHT_INLINE inline V from_bits(std::uint32_t bits) {
  return V::splat(std::bit_cast<f32>(bits));
}

/// A vector whose lanes also serve as 32-bit integers, or as four bytes each. Quantised
/// weights need one.
template <class V>
concept WordVector = Vector<V> && requires(const V& v, i8* bytes, const f32* table) {
  V::widen(bytes);           // Extends one i8 or u8 into each lane.
  v.store_low_bytes(bytes);  // Stores the low byte of each lane.
  add_words(v, v);
  v.shifted(1);                            // Shifts left, or right if the count is negative.
  words_to_floats(v), floats_to_words(v);  // Round to nearest; values must fit an i32.

  // These look up each byte, or each lane, in a table of 16 entries. Indices must be below 16.
  look_up_bytes(bytes, v), look_up_floats(table, v);

  { max_lanes(v) } -> std::same_as<f32>;  // The result is unspecified if a lane is NaN.
};

template <Vector V>
TILEWRIGHT_INLINE inline V load_bits(const void* address) {
  return V::load(static_cast<const f32*>(address));
}

template <Vector V>
TILEWRIGHT_INLINE inline void store_bits(const V& value, void* address) {
  value.store(static_cast<f32*>(address));
}

namespace detail {

/// Converts floats that have no sign, infinity or NaN to f32. Their exponent, whose bias is Bias,
/// is `placed` at the bottom of an f32's. No step has a subnormal operand.
template <int Bias, Vector V>
TILEWRIGHT_INLINE inline V widen_magnitude(const V& placed) {
  const V biased = add_words(placed, from_bits<V>((127 - Bias) << 23));
  // For a subnormal, `biased` has gained a leading 1 and is halved. The multiply-add undoes both.
  return at_most(biased, multiply_add(biased, V::splat(2), V::splat(-2.0F / (1 << Bias))));
}

/// Converts 8-bit floats, sign-extended in each lane, to f32.
template <class T, Vector V>
TILEWRIGHT_INLINE inline V widen_float8(const V& bytes) {
  constexpr bool e4m3 = std::same_as<T, f8_e4m3>;
  constexpr int shift = e4m3 ? 20 : 21;
  const V placed = bytes.template shift_left<shift>();
  const V finite = widen_magnitude<(e4m3 ? 7 : 15)>(placed & from_bits<V>(0x7fU << shift));
  const V size = if_less(V::splat(T::largest), finite, finite | from_bits<V>(0x7f800000), finite);
  return size | (placed & V::splat(-0.0F));
}

}  // namespace detail

/// Loads a vector of any Stored type, and converts it to f32.
template <Vector V, Stored T>
TILEWRIGHT_INLINE inline V load(const T* address) {
  if constexpr (requires { V::load(address); }) {
    return V::load(address);
  } else if constexpr (!WordVector<V>) {
    std::array<f32, V::lanes> values;
    for (f32& value : values) value = read_element(address++);
    return V::load(values.data());
  } else if constexpr (!Integer<T>) {
    return detail::widen_float8<T>(V::widen(reinterpret_cast<const i8*>(address)));
  } else if constexpr (Byte<T>) {
    return words_to_floats(V::widen(address));
  } else {
    return words_to_floats(load_bits<V>(address));
  }
}

/// Stores a vector as T, rounding as `write_element` does.
template <Vector V, Stored T>
TILEWRIGHT_INLINE inline void store(const V& value, T* address) {
  if constexpr (Element<T>) {
    value.store(address);
  } else if constexpr (!WordVector<V> || !Integer<T>) {
    std::array<f32, V::lanes> values;
    value.store(values.data());
    for (const f32 lane : values) write_element(address++, lane);
  } else {
    const V number = if_equal(value, value, value, V::splat(0));
    const V words =
        floats_to_words(at_most(at_least(number, V::splat(tilewright::detail::lowest_of<T>)),
                                V::splat(tilewright::detail::highest_of<T>)));
    Byte<T> ? words.store_low_bytes(address) : store_bits(words, address);
  }
}

/// Loads `count` elements and zeroes the other lanes. Nothing past those elements is read.
template <Vector V, Stored T>
TILEWRIGHT_INLINE inline V load_first(const T* address, Index count) {
  if constexpr (requires { V::load_masked(address, count); }) {
    return V::load_masked(address, count);
  } else {
    if (count == V::lanes) return load<V>(address);
    std::array<T, V::lanes> staged{};
    std::memcpy(staged.data(), static_cast<const void*>(address),
                static_cast<std::size_t>(count) * sizeof(T));
    return load<V>(staged.data());
  }
}

/// Stores the first `count` lanes and touches nothing else.
template <Vector V, Stored T>
TILEWRIGHT_INLINE inline void store_first(const V& value, T* address, Index count) {
  if constexpr (requires { value.store_masked(address, count); }) {
    value.store_masked(address, count);
  } else {
    if (count == V::lanes) return store(value, address);
    std::array<T, V::lanes> staged;
    store(value, staged.data());
    std::memcpy(static_cast<void*>(address), staged.data(),
                static_cast<std::size_t>(count) * sizeof(T));
  }
}

/// Sets each of Count `totals` to the sum of one vector's lanes.
template <Index Count, Vector V>
TILEWRIGHT_INLINE inline void sum_each(const V* vectors, f32* totals) {
  Index done = 0;
  if constexpr (requires { V::sum_four(vectors, totals); }) {
    TILEWRIGHT_UNROLL
    for (; done + 4 <= Count; done += 4) V::sum_four(vectors + done, totals + done);
  }
  TILEWRIGHT_UNROLL
  for (; done < Count; ++done) totals[done] = sum_lanes(vectors[done]);
}

/// value × 2^power for a whole `power` from -252 to 254, with gradual underflow.
template <Vector V>
TILEWRIGHT_INLINE inline V scale_by_power_of_two(const V& value, const V& power) {
  if constexpr (requires { value.scaled(power); }) {
    return value.scaled(power);
  } else {
    // Adding 2^23 leaves a whole number in the low bits, to be shifted into the exponent field.
    const V bias = V::splat(0x1p23F + 127);
    const V half = multiply_add(power, V::splat(0.5F), bias);
    const V rest = power - (half - bias) + bias;
    return value * half.template shift_left<23>() * rest.template shift_left<23>();
  }
}

// Arithmetic between vectors and scalars, and comparisons, which give 1 or 0 in each lane.

namespace detail {
/// The scalar is tested first, because Vector looks up these operators and would otherwise recurse.
template <class Plain, class V>
concept ScalarOperand = std::is_arithmetic_v<Plain> && Vector<V>;
}  // namespace detail

#define TILEWRIGHT_WITH_NUMBERS(op)                             \
  template <class V, detail::ScalarOperand<V> Plain>            \
  TILEWRIGHT_INLINE inline V operator op(const V& x, Plain y) { \
    return x op V::splat(static_cast<f32>(y));                  \
  }                                                             \
  template <class V, detail::ScalarOperand<V> Plain>            \
  TILEWRIGHT_INLINE inline V operator op(Plain x, const V& y) { \
    return V::splat(static_cast<f32>(x)) op y;                  \
  }

template <Vector V>
TILEWRIGHT_INLINE inline V operator-(const V& x) {
  return x ^ V::splat(-0.0F);
}

template <Vector V>
TILEWRIGHT_INLINE inline V operator<(const V& x, const V& y) {
  return if_less(x, y, V::splat(1), V::splat(0));
}

template <Vector V>
TILEWRIGHT_INLINE inline V operator>(const V& x, const V& y) {
  return y < x;
}

template <Vector V>
TILEWRIGHT_INLINE inline V operator<=(const V& x, const V& y) {
  return if_equal(x, y, V::splat(1), x < y);
}

template <Vector V>
TILEWRIGHT_INLINE inline V operator>=(const V& x, const V& y) {
  return y <= x;
}

TILEWRIGHT_WITH_NUMBERS(+)
TILEWRIGHT_WITH_NUMBERS(-)
TILEWRIGHT_WITH_NUMBERS(*)
TILEWRIGHT_WITH_NUMBERS(/)
TILEWRIGHT_WITH_NUMBERS(<)
TILEWRIGHT_WITH_NUMBERS(>)
TILEWRIGHT_WITH_NUMBERS(<=)
TILEWRIGHT_WITH_NUMBERS(>=)

#undef TILEWRIGHT_WITH_NUMBERS

}  // namespace tilewright::arch
