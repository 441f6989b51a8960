#pragma once

#include <limits>

#include "tilewright/arch/vector.hpp"

// Maths on any target's vectors. Each function is right for every input: infinities give the exact
// function's limits, and NaN gives NaN. docs/targets.md states the accuracy, and
// scripts/fit_polynomials.py makes the coefficients.

namespace tilewright::tile {

using arch::Vector;

namespace detail {

inline constexpr f32 infinity = std::numeric_limits<f32>::infinity();

// ln 2 in two parts. The first is short enough that its multiples by an exponent are exact.
inline constexpr f32 ln2_high = 0x1.62e4p-1F;
inline constexpr f32 ln2_low = 1.4286068e-6F;

/// Evaluates a polynomial whose coefficients are given highest power first.
template <Vector V, class... Rest>
TILEWRIGHT_INLINE inline V polynomial(const V& x, f32 leading, Rest... rest) {
  V sum = V::splat(leading);
  ((sum = multiply_add(sum, x, V::splat(rest))), ...);
  return sum;
}

/// Rounds to the nearest integer, for |x| below 2^22.
template <Vector V>
TILEWRIGHT_INLINE inline V round(const V& x) {
  return (x + 0x1.8p23F) - 0x1.8p23F;
}

/// 2^x for x from -½ to ½.
template <Vector V>
TILEWRIGHT_INLINE inline V exp2_near_zero(const V& x) {
  return polynomial(x, 0.0013264727F, 0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F);
}

/// 2^x for x from -127.5 to 127. Below -126.5 it is 0.
template <Vector V>
TILEWRIGHT_INLINE inline V bounded_exp2(const V& x) {
  // The addition rounds x, and leaves the biased exponent in the low bits.
  constexpr f32 shifter = 0x1.8p23F + 127;
  const V shifted = x + shifter;
  return exp2_near_zero(x - (shifted - shifter)) * shifted.template shift_left<23>();
}

template <Vector V>
TILEWRIGHT_INLINE inline V with_sign_of(const V& x, const V& magnitude) {
  return magnitude | (x & V::splat(-0.0F));
}

}  // namespace detail

template <Vector V>
TILEWRIGHT_INLINE inline V abs(const V& x) {
  return x & arch::from_bits<V>(0x7fffffff);
}

template <Vector V>
TILEWRIGHT_INLINE inline V maximum(const V& x, const V& y) {
  return if_equal(y, y, at_least(x, y), y);
}

template <Vector V>
TILEWRIGHT_INLINE inline V minimum(const V& x, const V& y) {
  return if_equal(y, y, at_most(x, y), y);
}

template <Vector V>
TILEWRIGHT_INLINE inline V exp(const V& x) {
  const V bounded = at_most(at_least(x, V::splat(-105)), V::splat(89));
  const V power = detail::round(bounded * 1.442695F);
  const V rest = multiply_add(power, V::splat(-detail::ln2_low),
                              multiply_add(power, V::splat(-detail::ln2_high), bounded));
  const V fraction = detail::polynomial(rest, 0.001395063F, 0.00836897F, 0.041666202F, 0.16666518F,
                                        0.5F, 1.0F, 1.0F);
  return scale_by_power_of_two(fraction, power);
}

template <Vector V>
TILEWRIGHT_INLINE inline V log(const V& x) {
  // Split x into 2^power × (1 + rest), with 1 + rest between √½ and √2.
  const V smallest_normal = V::splat(0x1p-126F);
  const V normal = if_less(x, smallest_normal, x * 0x1p24F, x);
  const V mantissa = (normal & arch::from_bits<V>(0x007fffff)) | V::splat(1);
  const V exponent = (normal.template shift_right<23>() | V::splat(0x1p23F)) -
                     if_less(x, smallest_normal, V::splat(0x1p23F + 151), V::splat(0x1p23F + 127));
  const V root_two = V::splat(1.4142135F);
  const V power = exponent + (root_two < mantissa);
  const V rest = if_less(root_two, mantissa, mantissa * 0.5F, mantissa) - 1;

  const V series =
      detail::polynomial(rest, -0.07823378F, 0.13004832F, -0.13208796F, 0.14163469F, -0.1661115F,
                         0.20003016F, -0.25001523F, 0.33333308F, -0.49999988F);
  const V small = multiply_add(rest * rest, series, power * detail::ln2_low) + rest;
  const V finite = multiply_add(power, V::splat(detail::ln2_high), small);

  const V zero = V::splat(0);
  const V not_positive = if_equal(x, zero, V::splat(-detail::infinity),
                                  V::splat(std::numeric_limits<f32>::quiet_NaN()));
  return if_less(zero, x, if_less(x, V::splat(detail::infinity), finite, x), not_positive);
}

template <Vector V>
TILEWRIGHT_INLINE inline V log1p(const V& x) {
  const V sum = x + 1;
  const V lost_in_rounding = (x - (sum - 1)) / sum;
  // The correction is NaN where the logarithm is infinite, and is dropped there.
  return log(sum) + if_equal(lost_in_rounding, lost_in_rounding, lost_in_rounding, V::splat(0));
}

template <Vector V>
TILEWRIGHT_INLINE inline V tanh(const V& x) {
  const V size = abs(x);
  const V square = x * x;
  const V series = detail::polynomial(square, -0.0057170447F, 0.020650586F, -0.053743497F,
                                      0.13331491F, -0.33333284F);
  const V near_zero = multiply_add(size * square, series, size);
  const V tail = 1 - 2 / (detail::bounded_exp2(at_most(size, V::splat(10)) * 2.88539F) + 1);
  return detail::with_sign_of(x, if_less(size, V::splat(0.625F), near_zero, tail));
}

template <Vector V>
TILEWRIGHT_INLINE inline V erf(const V& x) {
  const V size = at_most(abs(x), V::splat(4));
  const V series = detail::polynomial(size * size, 7.889123e-05F, -0.0008020842F, 0.0051895357F,
                                      -0.026854444F, 0.112836F, -0.37612626F, 0.12837917F);
  const V log2_erfc = detail::polynomial(size, 0.0002677268F, -0.0042409576F, 0.031458426F,
                                         -0.14865151F, -0.920765F, -1.6259751F, -0.0005103083F);
  return detail::with_sign_of(x, if_less(size, V::splat(1), multiply_add(size, series, size),
                                         1 - detail::bounded_exp2(log2_erfc)));
}

template <Vector V>
TILEWRIGHT_INLINE inline V sigmoid(const V& x) {
  const V decay = exp(x | V::splat(-0.0F));  // This is e^-|x|, which cannot overflow.
  return if_less(x, V::splat(0), decay, V::splat(1)) / (decay + 1);
}

namespace detail {

/// x × sigmoid(gate), for a gate that goes to -∞ when x does.
template <Vector V>
TILEWRIGHT_INLINE inline V gated(const V& x, const V& gate) {
  return at_least(x, V::splat(std::numeric_limits<f32>::lowest())) * sigmoid(gate);
}

}  // namespace detail

template <Vector V>
TILEWRIGHT_INLINE inline V relu(const V& x) {
  return at_least(x, V::splat(0));
}

template <Vector V>
TILEWRIGHT_INLINE inline V silu(const V& x) {
  return detail::gated(x, x);
}

/// x Φ(x), computed as relu(x) - |x| Φ(-|x|): one polynomial, and no cancellation in the tail.
template <Vector V>
TILEWRIGHT_INLINE inline V gelu(const V& x) {
  const V size = at_most(abs(x), V::splat(12.3125F));  // The tail is 0 from here on.
  const V log2_tail = detail::polynomial(size, 1.7925566e-05F, -0.00064877135F, 0.007726175F,
                                         -0.05292866F, -0.45908204F, -1.151117F, -1.0F);
  return relu(x) - size * detail::bounded_exp2(log2_tail);
}

/// ½x (1 + tanh(√(2/π) (x + 0.044715x³))), computed through sigmoid(2y) = ½ (1 + tanh y).
template <Vector V>
TILEWRIGHT_INLINE inline V gelu_tanh(const V& x) {
  return detail::gated(x, x * detail::polynomial(x * x, 0.071354814F, 1.5957692F));
}

/// Rounds to the nearest integer, with ties to even.
template <Vector V>
TILEWRIGHT_INLINE inline V round_to_integer(const V& x) {
  const V size = abs(x);
  const V whole = V::splat(0x1p23F);  // Every f32 from here up is an integer.
  return if_less(size, whole, detail::with_sign_of(x, size + whole - whole), x);
}

/// Rounds to the nearest value that T can represent.
template <Element T, Vector V>
TILEWRIGHT_INLINE inline V round_to(const V& x) {
  std::array<T, V::lanes> narrow;
  x.store(narrow.data());
  return V::load(narrow.data());
}

}  // namespace tilewright::tile
