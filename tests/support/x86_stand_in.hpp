#pragma once

// The AVX-512 intrinsics that the library uses, lane by lane as Intel's manual defines them, so
// that its AVX-512 code runs on any x86-64 machine. Masked lanes are never touched in memory.

#include <immintrin.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "tilewright/core/element.hpp"

#define TILEWRIGHT_AVX512
#define TILEWRIGHT_AVX512_BF16
#define TILEWRIGHT_CPU_HAS(feature) true

namespace tilewright::test::avx512 {

using Words = std::uint32_t __attribute__((vector_size(64)));
using Halves = std::uint16_t __attribute__((vector_size(32)));

template <class To, class From>
To as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// A Result whose lane i, as one of Lanes, is `lane(i)`.
template <class Result = __m512, class Lanes = Result, class Function>
[[gnu::noinline]] Result each(const Function& lane) {
  Lanes lanes{};
  for (int i = 0; i < 16; ++i) lanes[i] = lane(i);
  return as<Result>(lanes);
}

inline bool has(__mmask16 mask, int lane) { return (mask >> lane & 1) != 0; }

template <class Vector>
[[gnu::noinline]] void copy_masked(void* to, const void* from, __mmask16 mask) {
  constexpr std::size_t size = sizeof(Vector) / 16;
  for (std::size_t i = 0; i < 16; ++i) {
    if (!has(mask, static_cast<int>(i))) continue;
    std::memcpy(static_cast<char*>(to) + i * size, static_cast<const char*>(from) + i * size, size);
  }
}

template <class Vector>
Vector load(__mmask16 mask, const void* address) {
  Vector result{};
  copy_masked<Vector>(&result, address, mask);
  return result;
}

template <class Vector>
void store(void* address, __mmask16 mask, const Vector& value) {
  copy_masked<Vector>(address, &value, mask);
}

inline __m512 splat(float x) {
  return each([=](int) { return x; });
}
inline __m512i splat_word(std::uint32_t x) {
  return each<__m512i, Words>([=](int) { return x; });
}
inline __m512i add_words(__m512i x, __m512i y) { return as<__m512i>(as<Words>(x) + as<Words>(y)); }
inline __m512 fmadd(__m512 x, __m512 y, __m512 z) {
  return each([&](int i) { return std::fma(x[i], y[i], z[i]); });
}
inline __m512 sqrt(__m512 x) {
  return each([&](int i) { return std::sqrt(x[i]); });
}
inline __m512 min(__m512 x, __m512 y) {
  return each([&](int i) { return x[i] < y[i] ? x[i] : y[i]; });
}
inline __m512 max(__m512 x, __m512 y) {
  return each([&](int i) { return x[i] > y[i] ? x[i] : y[i]; });
}
inline __m512 blend(__mmask16 mask, __m512 x, __m512 y) {
  return each([&](int i) { return has(mask, i) ? y[i] : x[i]; });
}

inline __m512 scalef(__m512 x, __m512 power) {
  return each(
      [&](int i) { return static_cast<float>(x[i] * std::exp2(std::floor(double{power[i]}))); });
}

[[gnu::noinline]] inline __mmask16 compare(__m512 x, __m512 y, int predicate) {
  int mask = 0;
  for (int i = 0; i < 16; ++i)
    mask |= (predicate == _CMP_LT_OQ ? x[i] < y[i] : x[i] == y[i]) ? 1 << i : 0;
  return static_cast<__mmask16>(mask);
}

inline __m512 unpack(__m512 x, __m512 y, int half) {
  return each([&](int i) { return (i % 2 == 0 ? x : y)[i / 4 * 4 + 2 * half + i % 4 / 2]; });
}

inline __m512 shuffle(__m512 x, __m512 y, int order) {
  return each([&](int i) { return (i % 4 < 2 ? x : y)[i / 4 * 4 + (order >> i % 4 * 2 & 3)]; });
}

inline __m512 shuffle_blocks(__m512 x, __m512 y, int order) {
  return each([&](int i) { return (i < 8 ? x : y)[(order >> i / 4 * 2 & 3) * 4 + i % 4]; });
}

inline __m512i widen(__m256i x) {
  return as<__m512i>(__builtin_convertvector(as<Halves>(x), Words));
}
inline __m256i truncate(__m512i x) {
  return as<__m256i>(__builtin_convertvector(as<Words>(x), Halves));
}

inline __m512 from_f16(__m256i x) {
  return each([&](int i) { return static_cast<f32>(as<std::array<f16, 16>>(x).data()[i]); });
}

inline __m256i to_f16(__mmask16 mask, __m512 x) {
  return each<__m256i, Halves>([&](int i) { return f16(has(mask, i) ? x[i] : 0).bits; });
}

/// The odd product is added first, each with one rounding. Subnormals count as zero.
inline __m512 dot_bf16(__m512 sum, __m512bh x, __m512bh y) {
  const auto flush = [](f32 value) {
    return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value;
  };
  const auto left = as<std::array<bf16, 32>>(x);
  const auto right = as<std::array<bf16, 32>>(y);
  return each([&](int i) {
    f32 total = flush(sum[i]);
    for (const int k : {2 * i + 1, 2 * i}) {
      total = flush(std::fma(flush(f32(left.data()[k])), flush(f32(right.data()[k])), total));
    }
    return total;
  });
}

}  // namespace tilewright::test::avx512

// Compilers define some of these as macros.
#undef _mm512_cmp_ps_mask
#undef _mm512_maskz_cvtps_ph
#undef _mm512_shuffle_f32x4
#undef _mm512_shuffle_ps
#undef _mm512_slli_epi32
#undef _mm512_srli_epi32

// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming,*-macro-parentheses)
#define STAND_IN ::tilewright::test::avx512
#define _mm256_loadu_si256(address) STAND_IN::load<__m256i>(0xffff, address)
#define _mm256_mask_storeu_epi16 STAND_IN::store<__m256i>
#define _mm256_maskz_loadu_epi16 STAND_IN::load<__m256i>
#define _mm256_storeu_si256(address, x) STAND_IN::store<__m256i>(address, 0xffff, x)
#define _mm512_add_epi32 STAND_IN::add_words
#define _mm512_castps_si512 STAND_IN::as<__m512i>
#define _mm512_castsi512_ps STAND_IN::as<__m512>
#define _mm512_cmp_ps_mask STAND_IN::compare
#define _mm512_cvtepi32_epi16 STAND_IN::truncate
#define _mm512_cvtepu16_epi32 STAND_IN::widen
#define _mm512_cvtph_ps STAND_IN::from_f16
#define _mm512_cvtss_f32(x) (x)[0]
#define _mm512_dpbf16_ps STAND_IN::dot_bf16
#define _mm512_fmadd_ps STAND_IN::fmadd
#define _mm512_loadu_ps(address) STAND_IN::load<__m512>(0xffff, address)
#define _mm512_mask_blend_ps STAND_IN::blend
#define _mm512_mask_storeu_ps STAND_IN::store<__m512>
#define _mm512_maskz_cvtps_ph(mask, x, to_nearest) STAND_IN::to_f16(mask, x)
#define _mm512_maskz_loadu_ps STAND_IN::load<__m512>
#define _mm512_max_ps STAND_IN::max
#define _mm512_min_ps STAND_IN::min
#define _mm512_scalef_ps STAND_IN::scalef
#define _mm512_set1_epi32 STAND_IN::splat_word
#define _mm512_set1_ps STAND_IN::splat
#define _mm512_shuffle_f32x4 STAND_IN::shuffle_blocks
#define _mm512_shuffle_ps STAND_IN::shuffle
#define _mm512_slli_epi32(x, bits) STAND_IN::as<__m512i>(STAND_IN::as<STAND_IN::Words>(x) << (bits))
#define _mm512_sqrt_ps STAND_IN::sqrt
#define _mm512_srli_epi32(x, bits) STAND_IN::as<__m512i>(STAND_IN::as<STAND_IN::Words>(x) >> (bits))
#define _mm512_storeu_ps(address, x) STAND_IN::store<__m512>(address, 0xffff, x)
#define _mm512_unpackhi_ps(x, y) STAND_IN::unpack(x, y, 1)
#define _mm512_unpacklo_ps(x, y) STAND_IN::unpack(x, y, 0)
// NOLINTEND(*-reserved-identifier,*-identifier-naming,*-macro-parentheses)
