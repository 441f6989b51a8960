#pragma once

#include <immintrin.h>

#include "tilewright/arch/vector.hpp"

#define TILEWRIGHT_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace tilewright::arch {

struct alignas(32) Avx2Vector {
  using V = Avx2Vector;

  static constexpr Index lanes = 8;
  __m256 raw;

  Avx2Vector() = default;
  TILEWRIGHT_AVX2 Avx2Vector(const __m256& floats) : raw(floats) {}
  TILEWRIGHT_AVX2 Avx2Vector(const __m256i& bits) : raw(_mm256_castsi256_ps(bits)) {}
  TILEWRIGHT_AVX2 Avx2Vector(const V& other) : raw(other.raw) {}
  TILEWRIGHT_AVX2 V& operator=(const V& other) {
    raw = other.raw;
    return *this;
  }

  TILEWRIGHT_AVX2 static V splat(f32 x) { return _mm256_set1_ps(x); }

  TILEWRIGHT_AVX2 static V load(const f32* address) { return _mm256_loadu_ps(address); }
  TILEWRIGHT_AVX2 static V load(const f16* address) { return _mm256_cvtph_ps(halves(address)); }
  TILEWRIGHT_AVX2 static V load(const bf16* address) {
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves(address)), 16);
  }
  TILEWRIGHT_AVX2 static V load(const f8_e5m2* address) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), eight_bytes(address)));
  }
  /// Converts through an f16 whose top exponent bit is clear. Only a NaN carries into that bit.
  TILEWRIGHT_AVX2 static V load(const f8_e4m3* address) {
    const __m128i placed = _mm_slli_epi16(_mm_cvtepi8_epi16(eight_bytes(address)), 7);
    const __m128i top = _mm_add_epi16(placed, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000);
    return _mm256_cvtph_ps(placed ^ top) * 256;
  }
  /// Loads two vectors, whose integer steps then fill a register.
  TILEWRIGHT_AVX2 static void load_two(const f8_e4m3* address, V* two) {
    const __m256i placed = _mm256_slli_epi16(_mm256_cvtepi8_epi16(halves(address)), 7);
    const __m256i bits =
        placed ^ (_mm256_add_epi16(placed, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000));
    two[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(bits)) * 256;
    two[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1)) * 256;
  }
  TILEWRIGHT_AVX2 static V load_masked(const f32* address, Index count) {
    const __m256i lane = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(address,
                              _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), lane));
  }
  /// The masked load works on pairs of elements, so an odd last element is read separately.
  template <Element T>
  requires(sizeof(T) == 2) TILEWRIGHT_AVX2 static V load_masked(const T* address, Index count) {
    const __m128i lane = _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7);
    const __m128i paired = _mm_set1_epi16(static_cast<std::int16_t>(count & ~1));
    __m128i bits =
        _mm_maskload_epi32(reinterpret_cast<const int*>(address), _mm_cmpgt_epi16(paired, lane));
    if (count % 2 != 0) {
      const auto last = tilewright::detail::read_unaligned<std::int16_t>(address + count - 1);
      bits |= _mm_set1_epi16(last) & _mm_cmpeq_epi16(paired, lane);
    }
    return load(reinterpret_cast<const T*>(&bits));
  }

  TILEWRIGHT_AVX2 void store(f32* address) const { _mm256_storeu_ps(address, raw); }
  TILEWRIGHT_AVX2 void store(f16* address) const {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(address),
                     _mm256_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
  }
  TILEWRIGHT_AVX2 void store(bf16* address) const {
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(words(), 16), _mm256_set1_epi32(1));
    const V rounded = _mm256_add_epi32(_mm256_add_epi32(words(), _mm256_set1_epi32(0x7fff)), odd);
    const V quiet_nan = _mm256_or_si256(words(), _mm256_set1_epi32(0x400000));
    const __m256i result =
        _mm256_castps_si256(if_equal(*this, *this, rounded, quiet_nan).shift_right<16>().raw);
    _mm_storeu_si128(
        reinterpret_cast<__m128i_u*>(address),
        _mm_packus_epi32(_mm256_castsi256_si128(result), _mm256_extracti128_si256(result, 1)));
  }

  TILEWRIGHT_AVX2 friend V operator+(const V& x, const V& y) { return x.raw + y.raw; }
  TILEWRIGHT_AVX2 friend V operator-(const V& x, const V& y) { return x.raw - y.raw; }
  TILEWRIGHT_AVX2 friend V operator*(const V& x, const V& y) { return x.raw * y.raw; }
  TILEWRIGHT_AVX2 friend V operator/(const V& x, const V& y) { return x.raw / y.raw; }
  TILEWRIGHT_AVX2 friend V multiply_add(const V& x, const V& y, const V& z) {
    return _mm256_fmadd_ps(x.raw, y.raw, z.raw);
  }
  /// Returns this + x × y. It is assembly because g++, left to choose the instruction's form, moves
  /// a full register tile between registers and spills.
  TILEWRIGHT_AVX2 V plus_product(const V& x, const V& y) const {
    __m256 sum = raw;
    asm("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(x.raw), "x"(y.raw));
    return sum;
  }
  TILEWRIGHT_AVX2 friend V square_root(const V& x) { return _mm256_sqrt_ps(x.raw); }

  TILEWRIGHT_AVX2 friend V at_most(const V& x, const V& bound) {
    return _mm256_min_ps(bound.raw, x.raw);
  }
  TILEWRIGHT_AVX2 friend V at_least(const V& x, const V& bound) {
    return _mm256_max_ps(bound.raw, x.raw);
  }
  TILEWRIGHT_AVX2 friend V if_less(const V& x, const V& y, const V& then, const V& otherwise) {
    return _mm256_blendv_ps(otherwise.raw, then.raw, _mm256_cmp_ps(x.raw, y.raw, _CMP_LT_OQ));
  }
  TILEWRIGHT_AVX2 friend V if_equal(const V& x, const V& y, const V& then, const V& otherwise) {
    return _mm256_blendv_ps(otherwise.raw, then.raw, _mm256_cmp_ps(x.raw, y.raw, _CMP_EQ_OQ));
  }

  TILEWRIGHT_AVX2 friend V operator&(const V& x, const V& y) { return _mm256_and_ps(x.raw, y.raw); }
  TILEWRIGHT_AVX2 friend V operator|(const V& x, const V& y) { return _mm256_or_ps(x.raw, y.raw); }
  TILEWRIGHT_AVX2 friend V operator^(const V& x, const V& y) { return _mm256_xor_ps(x.raw, y.raw); }
  template <int Bits>
  TILEWRIGHT_AVX2 V shift_left() const {
    return _mm256_slli_epi32(words(), Bits);
  }
  template <int Bits>
  TILEWRIGHT_AVX2 V shift_right() const {
    return _mm256_srli_epi32(words(), Bits);
  }

  TILEWRIGHT_AVX2 friend f32 sum_lanes(const V& x) {
    const __m128 four = _mm256_castps256_ps128(x.raw) + _mm256_extractf128_ps(x.raw, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }

  /// Gives the same bits as four calls of `sum_lanes`, in half the operations.
  TILEWRIGHT_AVX2 static void sum_four(const V* x, f32* sums) {
    const auto pairs = [](const V& one, const V& other) TILEWRIGHT_AVX2 -> V {
      return _mm256_blend_ps(one.raw, other.raw, 0xf0) +
             _mm256_permute2f128_ps(one.raw, other.raw, 0x21);
    };
    const __m256 even = pairs(x[0], x[2]).raw;
    const __m256 odd = pairs(x[1], x[3]).raw;
    const __m256 twos = _mm256_unpacklo_ps(even, odd) + _mm256_unpackhi_ps(even, odd);
    const __m256 ones = twos + _mm256_permute_ps(twos, 0x4e);
    _mm_storeu_ps(sums,
                  _mm_movelh_ps(_mm256_castps256_ps128(ones), _mm256_extractf128_ps(ones, 1)));
  }

  TILEWRIGHT_AVX2 friend f32 max_lanes(const V& x) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x.raw), _mm256_extractf128_ps(x.raw, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
  }

  TILEWRIGHT_AVX2 __m256i words() const { return _mm256_castps_si256(raw); }

  template <Byte T>
  TILEWRIGHT_AVX2 static V widen(const T* bytes) {
    const __m128i eight = eight_bytes(bytes);
    return std::same_as<T, i8> ? _mm256_cvtepi8_epi32(eight) : _mm256_cvtepu8_epi32(eight);
  }
  TILEWRIGHT_AVX2 void store_low_bytes(void* address) const {
    const __m256i fours = _mm256_shuffle_epi8(words(), _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(
        static_cast<__m128i_u*>(address),
        _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
  }
  TILEWRIGHT_AVX2 V shifted(int left) const {
    return left < 0 ? _mm256_srli_epi32(words(), -left) : _mm256_slli_epi32(words(), left);
  }
  TILEWRIGHT_AVX2 friend V add_words(const V& x, const V& y) {
    return _mm256_add_epi32(x.words(), y.words());
  }
  TILEWRIGHT_AVX2 friend V words_to_floats(const V& x) { return _mm256_cvtepi32_ps(x.words()); }
  TILEWRIGHT_AVX2 friend V floats_to_words(const V& x) { return _mm256_cvtps_epi32(x.raw); }
  TILEWRIGHT_AVX2 static V repeat(const void* sixteen_bytes) {
    return _mm256_broadcastsi128_si256(halves(sixteen_bytes));
  }
  TILEWRIGHT_AVX2 V shuffled_bytes(const V& indices) const {
    return _mm256_shuffle_epi8(words(), indices.words());
  }
  TILEWRIGHT_AVX2 friend V look_up_bytes(const void* table, const V& indices) {
    return repeat(table).shuffled_bytes(indices);
  }
  TILEWRIGHT_AVX2 friend V look_up_floats(const f32* table, const V& indices) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table).raw, indices.words()),
                            _mm256_permutevar8x32_ps(load(table + lanes).raw, indices.words()),
                            indices.shift_left<28>().raw);
  }

  // `byte_pairs` adds adjacent products of unsigned and signed bytes into 16 bits, and `half_pairs`
  // adds adjacent products of 16-bit values into 32. The `plus_` functions are assembly, because
  // g++ would otherwise reorder the additions and spill the products.

  TILEWRIGHT_AVX2 static V byte_pairs(const V& x, const V& y) {
    return _mm256_maddubs_epi16(x.words(), y.words());
  }
  TILEWRIGHT_AVX2 static V half_pairs(const V& x, const V& y) {
    return _mm256_madd_epi16(x.words(), y.words());
  }
  TILEWRIGHT_AVX2 V plus_halves(const V& x) const {
    __m256 sum = raw;
    asm("vpaddw {%1, %0, %0|%0, %0, %1}" : "+x"(sum) : "x"(x.raw));
    return sum;
  }
  TILEWRIGHT_AVX2 V plus_words(const V& x) const {
    __m256 sum = raw;
    asm("vpaddd {%1, %0, %0|%0, %0, %1}" : "+x"(sum) : "x"(x.raw));
    return sum;
  }

  /// Transposes the 4×4 blocks, then swaps the two that are off the diagonal.
  TILEWRIGHT_AVX2 static void transpose(std::array<V, lanes>& rows) {
    std::array<V, lanes> blocks;
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < lanes; i += 4) {
      const __m256 top_left = _mm256_unpacklo_ps(rows[i].raw, rows[i + 1].raw);
      const __m256 top_right = _mm256_unpackhi_ps(rows[i].raw, rows[i + 1].raw);
      const __m256 bottom_left = _mm256_unpacklo_ps(rows[i + 2].raw, rows[i + 3].raw);
      const __m256 bottom_right = _mm256_unpackhi_ps(rows[i + 2].raw, rows[i + 3].raw);
      blocks[i] = _mm256_shuffle_ps(top_left, bottom_left, 0x44);
      blocks[i + 1] = _mm256_shuffle_ps(top_left, bottom_left, 0xee);
      blocks[i + 2] = _mm256_shuffle_ps(top_right, bottom_right, 0x44);
      blocks[i + 3] = _mm256_shuffle_ps(top_right, bottom_right, 0xee);
    }
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(blocks[i].raw, blocks[i + 4].raw, 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(blocks[i].raw, blocks[i + 4].raw, 0x31);
    }
  }

 private:
  static __m128i eight_bytes(const void* address) {
    return _mm_loadl_epi64(static_cast<const __m128i_u*>(address));
  }
  static __m128i halves(const void* address) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(address));
  }
};

}  // namespace tilewright::arch
