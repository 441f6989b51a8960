#pragma once

// The intrinsics past AVX2 that the library uses, lane by lane as Intel's manual defines them, so
// that those targets run on any x86-64 machine. Masked lanes are never touched in memory.

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "support/amx_stand_in.hpp"
#include "tilewright/arch/avx2/vector.hpp"  // Before some of its intrinsics are replaced.

#define TILEWRIGHT_AVX512
#define TILEWRIGHT_AVX512_BF16
#define TILEWRIGHT_AVX512_VNNI
#define TILEWRIGHT_AVX_VNNI TILEWRIGHT_AVX2
#define TILEWRIGHT_CPU_HAS(feature) true
#define TILEWRIGHT_PIN_VECTOR(value)
#define TILEWRIGHT_ADD_PRODUCT(sum, x, y) ((sum) = _mm512_fmadd_ps(x, y, sum))

namespace tilewright::arch::detail {
inline bool cpu_has_avx_vnni() { return true; }
}  // namespace tilewright::arch::detail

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
  // Unoptimised AVX2 code leaves the registers' upper halves in use, and Intel's CPUs then take
  // hundreds of cycles to go from this function's SSE to the C library's AVX and back.
  if (__builtin_cpu_supports("avx")) asm volatile("vzeroupper");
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

inline __m256bh to_bf16(__m512 x) {
  return each<__m256bh, Halves>([&](int i) { return bf16(flushed(x[i])).bits; });
}

inline __m512bh two_to_bf16(__m512 high, __m512 low) {
  return as<__m512bh>(std::array{to_bf16(low), to_bf16(high)});
}

inline __m512i permute_halves(__m512i indices, __m512i table) {
  auto halves = as<std::array<std::uint16_t, 32>>(indices);
  for (auto& half : halves) half = as<decltype(halves)>(table)[half % 32];
  return as<__m512i>(halves);
}

/// The odd product is added first, each with one rounding. Subnormals count as zero.
inline __m512 dot_bf16(__m512 sum, __m512bh x, __m512bh y) {
  const auto left = as<std::array<bf16, 32>>(x);
  const auto right = as<std::array<bf16, 32>>(y);
  return each([&](int i) {
    f32 total = sum[i];
    for (const int k : {2 * i + 1, 2 * i})
      total = add_bf16_product(total, left.data()[k], right.data()[k]);
    return total;
  });
}

template <class T, std::size_t Bytes = 64>
struct Lanes {
  T at[Bytes / sizeof(T)];
};

/// Converts each lane of a vector.
template <class Result, class To, class From, class Source>
[[gnu::noinline]] Result convert(const Source& source) {
  const auto from = as<Lanes<From, sizeof(Source)>>(source);
  Lanes<To, sizeof(Result)> to{};
  for (int i = 0; i < 16; ++i)
    to.at[i] = static_cast<To>(from.at[i]);  // NOLINT(*-signed-char-misuse)
  return as<Result>(to);
}

/// What is out of range becomes the lowest.
inline __m512i round_to_words(__m512 x) {
  return each<__m512i, Words>([&](int i) {
    return std::abs(x[i]) < 0x1p31F ? static_cast<std::uint32_t>(std::lrint(x[i])) : 0x80000000;
  });
}

inline __m512i repeat(__m128i x) { return as<__m512i>(Lanes<__m128i>{{x, x, x, x}}); }

inline __m512 permute(__m512i indices, __m512 x) {
  return each([&](int i) { return x[as<Words>(indices)[i] % 16]; });
}

inline __m512i permute_two(__m512i low, __m512i indices, __m512i high) {
  return each<__m512i, Words>([&](int i) {
    const std::uint32_t index = as<Words>(indices)[i];
    return as<Words>(index % 32 < 16 ? low : high)[index % 16];
  });
}

inline __m512i shift_each_right(__m512i x, __m512i counts) {
  return each<__m512i, Words>([&](int i) {
    return as<Words>(counts)[i] < 32 ? as<Words>(x)[i] >> as<Words>(counts)[i] : 0;
  });
}

[[gnu::noinline]] inline __mmask16 test_words(__m512i x, __m512i y) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (as<Words>(x)[i] & as<Words>(y)[i]) != 0 ? 1 << i : 0;
  return static_cast<__mmask16>(mask);
}

inline __m512i load_halves(__mmask32 mask, const void* address) {
  return as<__m512i>(Lanes<__m256i>{
      {load<__m256i>(static_cast<__mmask16>(mask), address),
       load<__m256i>(static_cast<__mmask16>(mask >> 16), static_cast<const char*>(address) + 32)}});
}

[[gnu::noinline]] inline __m512i shuffle_bytes(__m512i x, __m512i indices) {
  const auto table = as<Lanes<u8>>(x);
  auto bytes = as<Lanes<u8>>(indices);
  for (int i = 0; i < 64; ++i)
    bytes.at[i] = bytes.at[i] >= 128 ? 0 : table.at[i / 16 * 16 + bytes.at[i] % 16];
  return as<__m512i>(bytes);
}

/// Adds to each Sum the products of the Left and Right values that lie in its lane. A Sum of 16
/// bits saturates, and one of 32 wraps around.
template <class Sum, class Left, class Right, class Vector>
[[gnu::noinline]] void add_products(Vector& sums, const Vector& x, const Vector& y) {
  constexpr std::size_t count = sizeof(Sum) / sizeof(Left);
  auto totals = as<Lanes<Sum, sizeof x>>(sums);
  const auto left = as<Lanes<Left, sizeof x>>(x);
  const auto right = as<Lanes<Right, sizeof x>>(y);
  for (std::size_t i = 0; i < sizeof x / sizeof(Sum); ++i) {
    Index total = totals.at[i];
    for (std::size_t k = i * count; k < (i + 1) * count; ++k)
      total += Index{left.at[k]} * right.at[k];
    totals.at[i] =
        static_cast<Sum>(sizeof(Sum) == 2 ? std::clamp<Index>(total, -32768, 32767) : total);
  }
  std::memcpy(&sums, &totals, sizeof sums);
}

template <class Sum, class Left, class Right>
__m512i dot(__m512i sums, __m512i x, __m512i y) {
  add_products<Sum, Left, Right>(sums, x, y);
  return sums;
}

TILEWRIGHT_AVX2 inline __m256i dot_eight(__m256i sums, __m256i x, __m256i y) {
  add_products<i32, u8, i8>(sums, x, y);
  return sums;
}

inline __m512i add_halves(__m512i x, __m512i y) {
  using AllHalves = std::uint16_t __attribute__((vector_size(64)));
  return as<__m512i>(as<AllHalves>(x) + as<AllHalves>(y));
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
#define _mm256_cvtepi8_epi16 STAND_IN::convert<__m256i, std::int16_t, i8>
#define _mm256_dpbusd_avx_epi32 STAND_IN::dot_eight
#define _mm256_loadu_si256(address) STAND_IN::load<__m256i>(0xffff, address)
#define _mm256_mask_storeu_epi16 STAND_IN::store<__m256i>
#define _mm256_maskz_loadu_epi16 STAND_IN::load<__m256i>
#define _mm256_storeu_si256(address, x) STAND_IN::store<__m256i>(address, 0xffff, x)
#define _mm512_add_epi16 STAND_IN::add_halves
#define _mm512_add_epi32 STAND_IN::add_words
#define _mm512_broadcast_i32x4 STAND_IN::repeat
#define _mm512_castps_si512 STAND_IN::as<__m512i>
#define _mm512_castsi512_ps STAND_IN::as<__m512>
#define _mm512_cmp_ps_mask STAND_IN::compare
#define _mm512_cvtepi32_epi16 STAND_IN::truncate
#define _mm512_cvtepi32_epi8 STAND_IN::convert<__m128i, u8, i32>
#define _mm512_cvtepi32_ps STAND_IN::convert<__m512, f32, i32>
#define _mm512_cvtepi8_epi32 STAND_IN::convert<__m512i, i32, i8>
#define _mm512_cvtepu16_epi32 STAND_IN::widen
#define _mm512_cvtepu8_epi32 STAND_IN::convert<__m512i, i32, u8>
#define _mm512_cvtne2ps_pbh STAND_IN::two_to_bf16
#define _mm512_cvtneps_pbh STAND_IN::to_bf16
#define _mm512_cvtph_ps STAND_IN::from_f16
#define _mm512_cvtps_epi32 STAND_IN::round_to_words
#define _mm512_cvtss_f32(x) (x)[0]
#define _mm512_dpbf16_ps STAND_IN::dot_bf16
#define _mm512_dpbusd_epi32 STAND_IN::dot<i32, u8, i8>
#define _mm512_fmadd_ps STAND_IN::fmadd
#define _mm512_loadu_ps(address) STAND_IN::load<__m512>(0xffff, address)
#define _mm512_loadu_si512(address) STAND_IN::load<__m512i>(0xffff, address)
#define _mm512_madd_epi16(x, y) STAND_IN::dot<i32, std::int16_t, std::int16_t>(__m512i{}, x, y)
#define _mm512_maddubs_epi16(x, y) STAND_IN::dot<std::int16_t, u8, i8>(__m512i{}, x, y)
#define _mm512_mask_blend_ps STAND_IN::blend
#define _mm512_mask_storeu_ps STAND_IN::store<__m512>
#define _mm512_maskz_cvtps_ph(mask, x, to_nearest) STAND_IN::to_f16(mask, x)
#define _mm512_maskz_loadu_epi16 STAND_IN::load_halves
#define _mm512_maskz_loadu_ps STAND_IN::load<__m512>
#define _mm512_max_ps STAND_IN::max
#define _mm512_min_ps STAND_IN::min
#define _mm512_permutex2var_epi32 STAND_IN::permute_two
#define _mm512_permutexvar_epi16 STAND_IN::permute_halves
#define _mm512_permutexvar_ps STAND_IN::permute
#define _mm512_scalef_ps STAND_IN::scalef
#define _mm512_set1_epi32 STAND_IN::splat_word
#define _mm512_set1_ps STAND_IN::splat
#define _mm512_shuffle_epi8 STAND_IN::shuffle_bytes
#define _mm512_shuffle_f32x4 STAND_IN::shuffle_blocks
#define _mm512_shuffle_ps STAND_IN::shuffle
#define _mm512_slli_epi32(x, bits) STAND_IN::as<__m512i>(STAND_IN::as<STAND_IN::Words>(x) << (bits))
#define _mm512_sqrt_ps STAND_IN::sqrt
#define _mm512_srli_epi32(x, bits) STAND_IN::as<__m512i>(STAND_IN::as<STAND_IN::Words>(x) >> (bits))
#define _mm512_srlv_epi32 STAND_IN::shift_each_right
#define _mm512_storeu_ps(address, x) STAND_IN::store<__m512>(address, 0xffff, x)
#define _mm512_test_epi32_mask STAND_IN::test_words
#define _mm512_unpackhi_ps(x, y) STAND_IN::unpack(x, y, 1)
#define _mm512_unpacklo_ps(x, y) STAND_IN::unpack(x, y, 0)
// NOLINTEND(*-reserved-identifier,*-identifier-naming,*-macro-parentheses)
