#pragma once

#include "tilewright/arch/vector.hpp"
#include "tilewright/arch/x86.hpp"

// g++ 12 warns about the deliberately undefined operand inside its own unmasked intrinsics.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace tilewright::arch {

struct alignas(64) Avx512Vector {
  using V = Avx512Vector;
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Halves = std::uint16_t __attribute__((vector_size(32)));

  static constexpr Index lanes = 16;
  __m512 raw;

  Avx512Vector() = default;
  TILEWRIGHT_AVX512 Avx512Vector(const __m512& floats) : raw(floats) {}
  TILEWRIGHT_AVX512 Avx512Vector(const __m512i& bits) : raw(_mm512_castsi512_ps(bits)) {}
  TILEWRIGHT_AVX512 Avx512Vector(const V& other) : raw(other.raw) {}
  TILEWRIGHT_AVX512 V& operator=(const V& other) {
    raw = other.raw;
    return *this;
  }

  TILEWRIGHT_AVX512 static V splat(f32 x) { return _mm512_set1_ps(x); }

  TILEWRIGHT_AVX512 static V load(const f32* address) { return _mm512_loadu_ps(address); }
  template <Element T>
  TILEWRIGHT_AVX512 static V load(const T* address) {
    return widen_halves<T>(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(address)));
  }
  TILEWRIGHT_AVX512 static V load(const f8_e5m2* address) {
    return _mm512_cvtph_ps(reinterpret_cast<__m256i>(sign_extended(address) << 8));
  }
  /// Converts as Avx2Vector does.
  TILEWRIGHT_AVX512 static V load(const f8_e4m3* address) {
    const Halves placed = sign_extended(address) << 7;
    return _mm512_cvtph_ps(reinterpret_cast<__m256i>(placed ^ ((placed + 0x80) & 0x4000))) * 256;
  }
  template <Element T>
  TILEWRIGHT_AVX512 static V load_masked(const T* address, Index count) {
    if constexpr (std::same_as<T, f32>) {
      return _mm512_maskz_loadu_ps(first(count), address);
    } else {
      return widen_halves<T>(_mm256_maskz_loadu_epi16(first(count), address));
    }
  }

  TILEWRIGHT_AVX512 void store(f32* address) const { _mm512_storeu_ps(address, raw); }
  template <Element T>
  TILEWRIGHT_AVX512 void store(T* address) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(address), narrow<T>());
  }
  template <Element T>
  TILEWRIGHT_AVX512 void store_masked(T* address, Index count) const {
    if constexpr (std::same_as<T, f32>) {
      _mm512_mask_storeu_ps(address, first(count), raw);
    } else {
      _mm256_mask_storeu_epi16(address, first(count), narrow<T>());
    }
  }

  TILEWRIGHT_AVX512 friend V operator+(const V& x, const V& y) { return x.raw + y.raw; }
  TILEWRIGHT_AVX512 friend V operator-(const V& x, const V& y) { return x.raw - y.raw; }
  TILEWRIGHT_AVX512 friend V operator*(const V& x, const V& y) { return x.raw * y.raw; }
  TILEWRIGHT_AVX512 friend V operator/(const V& x, const V& y) { return x.raw / y.raw; }
  TILEWRIGHT_AVX512 friend V multiply_add(const V& x, const V& y, const V& z) {
    return _mm512_fmadd_ps(x.raw, y.raw, z.raw);
  }
  TILEWRIGHT_AVX512 friend V square_root(const V& x) { return _mm512_sqrt_ps(x.raw); }
  TILEWRIGHT_AVX512 V scaled(const V& power) const { return _mm512_scalef_ps(raw, power.raw); }

  TILEWRIGHT_AVX512 friend V at_most(const V& x, const V& bound) {
    return _mm512_min_ps(bound.raw, x.raw);
  }
  TILEWRIGHT_AVX512 friend V at_least(const V& x, const V& bound) {
    return _mm512_max_ps(bound.raw, x.raw);
  }
  TILEWRIGHT_AVX512 friend V if_less(const V& x, const V& y, const V& then, const V& otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(x.raw, y.raw, _CMP_LT_OQ), otherwise.raw,
                                then.raw);
  }
  TILEWRIGHT_AVX512 friend V if_equal(const V& x, const V& y, const V& then, const V& otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(x.raw, y.raw, _CMP_EQ_OQ), otherwise.raw,
                                then.raw);
  }

  TILEWRIGHT_AVX512 friend V operator&(const V& x, const V& y) { return x.words() & y.words(); }
  TILEWRIGHT_AVX512 friend V operator|(const V& x, const V& y) { return x.words() | y.words(); }
  TILEWRIGHT_AVX512 friend V operator^(const V& x, const V& y) { return x.words() ^ y.words(); }
  template <int Bits>
  TILEWRIGHT_AVX512 V shift_left() const {
    return _mm512_slli_epi32(words(), Bits);
  }
  template <int Bits>
  TILEWRIGHT_AVX512 V shift_right() const {
    return _mm512_srli_epi32(words(), Bits);
  }

  TILEWRIGHT_AVX512 friend f32 sum_lanes(const V& x) {
    const __m512 eight = x.raw + _mm512_shuffle_f32x4(x.raw, x.raw, 0x4e);
    const __m512 four = eight + _mm512_shuffle_f32x4(eight, eight, 0xb1);
    const __m512 two = four + _mm512_shuffle_ps(four, four, 0x4e);
    return _mm512_cvtss_f32(two + _mm512_shuffle_ps(two, two, 0xb1));
  }

  /// Gives the same bits as four calls of `sum_lanes`, in under half the operations.
  TILEWRIGHT_AVX512 static void sum_four(const V* x, f32* sums) {
    const auto eights = [](const V& one, const V& other) TILEWRIGHT_AVX512 -> V {
      return _mm512_shuffle_f32x4(one.raw, other.raw, 0x44) +
             _mm512_shuffle_f32x4(one.raw, other.raw, 0xee);
    };
    const __m512 low = eights(x[0], x[1]).raw;
    const __m512 high = eights(x[2], x[3]).raw;
    const __m512 fours =
        _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xdd);
    const __m512 twos = fours + _mm512_shuffle_ps(fours, fours, 0x4e);
    const __m512 firsts = _mm512_permutexvar_ps(reinterpret_cast<__m512i>(Words{0, 4, 8, 12}),
                                                twos + _mm512_shuffle_ps(twos, twos, 0xb1));
    std::memcpy(sums, &firsts, 4 * sizeof(f32));
  }

  TILEWRIGHT_AVX512 friend f32 max_lanes(const V& x) {
    const __m512 eight = _mm512_max_ps(x.raw, _mm512_shuffle_f32x4(x.raw, x.raw, 0x4e));
    const __m512 four = _mm512_max_ps(eight, _mm512_shuffle_f32x4(eight, eight, 0xb1));
    const __m512 two = _mm512_max_ps(four, _mm512_shuffle_ps(four, four, 0x4e));
    return _mm512_cvtss_f32(_mm512_max_ps(two, _mm512_shuffle_ps(two, two, 0xb1)));
  }

  TILEWRIGHT_AVX512 __m512i words() const { return _mm512_castps_si512(raw); }

  template <Byte T>
  TILEWRIGHT_AVX512 static V widen(const T* bytes) {
    return std::same_as<T, i8> ? _mm512_cvtepi8_epi32(sixteen(bytes))
                               : _mm512_cvtepu8_epi32(sixteen(bytes));
  }
  TILEWRIGHT_AVX512 void store_low_bytes(void* address) const {
    _mm_storeu_si128(static_cast<__m128i_u*>(address), _mm512_cvtepi32_epi8(words()));
  }
  TILEWRIGHT_AVX512 V shifted(int left) const {
    const auto bits = reinterpret_cast<Words>(raw);
    return reinterpret_cast<__m512>(left < 0 ? bits >> -left : bits << left);
  }
  TILEWRIGHT_AVX512 friend V add_words(const V& x, const V& y) {
    return _mm512_add_epi32(x.words(), y.words());
  }
  TILEWRIGHT_AVX512 friend V words_to_floats(const V& x) { return _mm512_cvtepi32_ps(x.words()); }
  TILEWRIGHT_AVX512 friend V floats_to_words(const V& x) { return _mm512_cvtps_epi32(x.raw); }
  TILEWRIGHT_AVX512 static V repeat(const void* sixteen_bytes) {
    return _mm512_broadcast_i32x4(sixteen(sixteen_bytes));
  }
  TILEWRIGHT_AVX512 V shuffled_bytes(const V& indices) const {
    return _mm512_shuffle_epi8(words(), indices.words());
  }
  TILEWRIGHT_AVX512 friend V look_up_bytes(const void* table, const V& indices) {
    return repeat(table).shuffled_bytes(indices);
  }
  TILEWRIGHT_AVX512 friend V look_up_floats(const f32* table, const V& indices) {
    return _mm512_permutexvar_ps(indices.words(), load(table).raw);
  }

  /// Loads consecutive fields of Bits each. A lane's higher bits are unspecified.
  template <unsigned Bits>
  TILEWRIGHT_AVX512 static V load_fields(const void* address) {
    const Words first = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * Bits;
    const __m512i pairs =
        _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(first / 16 * 0x10001 + 0x10000),
                                 _mm512_maskz_loadu_epi16((1U << Bits) - 1, address));
    return _mm512_srlv_epi32(pairs, reinterpret_cast<__m512i>(first % 16));
  }

  /// Returns `then` in the lanes that have the one-bit mask `bit`, and `otherwise` in the rest.
  TILEWRIGHT_AVX512 V if_bit(int bit, const V& then, const V& otherwise) const {
    return _mm512_mask_blend_ps(_mm512_test_epi32_mask(words(), _mm512_set1_epi32(bit)),
                                otherwise.raw, then.raw);
  }

  /// Looks up each lane's low 5 bits in a table of 32 words.
  TILEWRIGHT_AVX512 V look_up_32(const std::uint32_t* table) const {
    return _mm512_permutex2var_epi32(_mm512_loadu_si512(table), words(),
                                     _mm512_loadu_si512(table + lanes));
  }

  // The next five functions are explained in Avx2Vector.
  TILEWRIGHT_AVX512 V plus_product(const V& x, const V& y) const {
    __m512 sum = raw;
    TILEWRIGHT_ADD_PRODUCT(sum, x.raw, y.raw);
    return sum;
  }
  TILEWRIGHT_AVX512 static V byte_pairs(const V& x, const V& y) {
    return _mm512_maddubs_epi16(x.words(), y.words());
  }
  TILEWRIGHT_AVX512 static V half_pairs(const V& x, const V& y) {
    return _mm512_madd_epi16(x.words(), y.words());
  }
  TILEWRIGHT_AVX512 V plus_halves(const V& x) const {
    return V(_mm512_add_epi16(words(), x.words())).pinned();
  }
  TILEWRIGHT_AVX512 V plus_words(const V& x) const { return add_words(*this, x).pinned(); }

  /// Returns the same value, hidden from the optimiser so that it cannot reorder additions.
  TILEWRIGHT_AVX512 V pinned() const {
    __m512 value = raw;
    TILEWRIGHT_PIN_VECTOR(value);
    return value;
  }

  /// Transposes each 4×4 block, then the 4×4 arrangement of the blocks.
  TILEWRIGHT_AVX512 static void transpose(std::array<V, lanes>& rows) {
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < lanes; i += 4) {
      const __m512 top_left = _mm512_unpacklo_ps(rows[i].raw, rows[i + 1].raw);
      const __m512 top_right = _mm512_unpackhi_ps(rows[i].raw, rows[i + 1].raw);
      const __m512 bottom_left = _mm512_unpacklo_ps(rows[i + 2].raw, rows[i + 3].raw);
      const __m512 bottom_right = _mm512_unpackhi_ps(rows[i + 2].raw, rows[i + 3].raw);
      rows[i] = _mm512_shuffle_ps(top_left, bottom_left, 0x44);
      rows[i + 1] = _mm512_shuffle_ps(top_left, bottom_left, 0xee);
      rows[i + 2] = _mm512_shuffle_ps(top_right, bottom_right, 0x44);
      rows[i + 3] = _mm512_shuffle_ps(top_right, bottom_right, 0xee);
    }
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < 4; ++i) {
      const __m512 top_even = _mm512_shuffle_f32x4(rows[i].raw, rows[i + 4].raw, 0x88);
      const __m512 top_odd = _mm512_shuffle_f32x4(rows[i].raw, rows[i + 4].raw, 0xdd);
      const __m512 bottom_even = _mm512_shuffle_f32x4(rows[i + 8].raw, rows[i + 12].raw, 0x88);
      const __m512 bottom_odd = _mm512_shuffle_f32x4(rows[i + 8].raw, rows[i + 12].raw, 0xdd);
      rows[i] = _mm512_shuffle_f32x4(top_even, bottom_even, 0x88);
      rows[i + 4] = _mm512_shuffle_f32x4(top_odd, bottom_odd, 0x88);
      rows[i + 8] = _mm512_shuffle_f32x4(top_even, bottom_even, 0xdd);
      rows[i + 12] = _mm512_shuffle_f32x4(top_odd, bottom_odd, 0xdd);
    }
  }

 private:
  static __mmask16 first(Index count) { return static_cast<__mmask16>((1U << count) - 1); }

  TILEWRIGHT_AVX512 static __m128i sixteen(const void* bytes) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(bytes));
  }

  TILEWRIGHT_AVX512 static Halves sign_extended(const void* bytes) {
    return reinterpret_cast<Halves>(_mm256_cvtepi8_epi16(sixteen(bytes)));
  }

  template <Element T>
  TILEWRIGHT_AVX512 static V widen_halves(const __m256i& halves) {
    if constexpr (std::same_as<T, f16>) {
      return _mm512_cvtph_ps(halves);
    } else {
      return _mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
    }
  }

  template <Element T>
  TILEWRIGHT_AVX512 __m256i narrow() const {
    if constexpr (std::same_as<T, f16>) {
      return _mm512_maskz_cvtps_ph(first(lanes), raw, _MM_FROUND_TO_NEAREST_INT);
    } else {
      const __m512i odd = _mm512_srli_epi32(words(), 16) & _mm512_set1_epi32(1);
      const V rounded = _mm512_add_epi32(_mm512_add_epi32(words(), _mm512_set1_epi32(0x7fff)), odd);
      const V quiet_nan = words() | _mm512_set1_epi32(0x400000);
      return _mm512_cvtepi32_epi16(
          if_equal(*this, *this, rounded, quiet_nan).shift_right<16>().words());
    }
  }
};

}  // namespace tilewright::arch

#pragma GCC diagnostic pop
