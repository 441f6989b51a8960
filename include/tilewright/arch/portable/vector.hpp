#pragma once

#include <cmath>

#include "tilewright/arch/vector.hpp"

namespace tilewright::arch {

/// Four lanes in the compiler's generic vector type: SSE2 on x86-64, and native SIMD elsewhere.
struct PortableVector {
  using V = PortableVector;
  using Floats = f32 __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Integers = i32 __attribute__((vector_size(16)));
  using Halves = std::uint16_t __attribute__((vector_size(8)));

  static constexpr Index lanes = 4;
  Floats raw;

  static V splat(f32 x) { return {Floats{x, x, x, x}}; }

  static V load(const f32* address) {
    return {tilewright::detail::read_unaligned<Floats>(address)};
  }
  static V load(const bf16* address) { return of(widen_halves(address) << 16); }
  static V load(const f16* address) {
    const Words halves = widen_halves(address);
    const Words magnitude = halves & 0x7fff;
    const Words rebiased = (magnitude << 13) + (112 << 23);
    const Words subnormal = (of(rebiased + (1 << 23)) - splat(0x1p-14F)).words();
    const Words normal = magnitude >= 0x7c00 ? rebiased + (112 << 23) : rebiased;
    return of((magnitude < 0x400 ? subnormal : normal) | (halves & 0x8000) << 16);
  }

  void store(f32* address) const { std::memcpy(static_cast<void*>(address), &raw, sizeof raw); }
  template <Element T>
  void store(T* address) const {
    for (int lane = 0; lane < lanes; ++lane) write_element(address + lane, raw[lane]);
  }

  friend V operator+(const V& x, const V& y) { return {x.raw + y.raw}; }
  friend V operator-(const V& x, const V& y) { return {x.raw - y.raw}; }
  friend V operator*(const V& x, const V& y) { return {x.raw * y.raw}; }
  friend V operator/(const V& x, const V& y) { return {x.raw / y.raw}; }
  friend V multiply_add(const V& x, const V& y, const V& z) { return {x.raw * y.raw + z.raw}; }
  friend V square_root(const V& x) {
    return {
        Floats{std::sqrt(x.raw[0]), std::sqrt(x.raw[1]), std::sqrt(x.raw[2]), std::sqrt(x.raw[3])}};
  }

  friend V at_most(const V& x, const V& bound) { return if_less(bound, x, bound, x); }
  friend V at_least(const V& x, const V& bound) { return if_less(x, bound, bound, x); }
  friend V if_less(const V& x, const V& y, const V& then, const V& otherwise) {
    return {x.raw < y.raw ? then.raw : otherwise.raw};
  }
  friend V if_equal(const V& x, const V& y, const V& then, const V& otherwise) {
    return {x.raw == y.raw ? then.raw : otherwise.raw};
  }

  friend V operator&(const V& x, const V& y) { return of(x.words() & y.words()); }
  friend V operator|(const V& x, const V& y) { return of(x.words() | y.words()); }
  friend V operator^(const V& x, const V& y) { return of(x.words() ^ y.words()); }
  template <int Bits>
  V shift_left() const {
    return of(words() << Bits);
  }
  template <int Bits>
  V shift_right() const {
    return of(words() >> Bits);
  }

  friend f32 sum_lanes(const V& x) { return (x.raw[0] + x.raw[2]) + (x.raw[1] + x.raw[3]); }

  friend f32 max_lanes(const V& x) { return std::max({x.raw[0], x.raw[1], x.raw[2], x.raw[3]}); }

  template <Byte T>
  static V widen(const T* bytes) {
    return {std::bit_cast<Floats>(Integers{bytes[0], bytes[1], bytes[2], bytes[3]})};
  }
  void store_low_bytes(void* address) const {
    for (int lane = 0; lane < lanes; ++lane)
      static_cast<u8*>(address)[lane] = static_cast<u8>(words()[lane]);
  }
  V shifted(int left) const { return of(left < 0 ? words() >> -left : words() << left); }
  friend V add_words(const V& x, const V& y) { return of(x.words() + y.words()); }
  friend V words_to_floats(const V& x) {
    return {__builtin_convertvector(std::bit_cast<Integers>(x.raw), Floats)};
  }
  friend V floats_to_words(const V& x) {
    // Every f32 from 2^23 up is an integer. For smaller values, adding 2^23 does the rounding.
    const V size = of(x.words() & 0x7fffffff);
    const V shifter = if_less(size, splat(0x1p23F), splat(0x1p23F), splat(0)) | (x ^ size);
    return {std::bit_cast<Floats>(__builtin_convertvector((x + shifter - shifter).raw, Integers))};
  }
  friend V look_up_bytes(const void* table, const V& indices) {
    return of(look_up(static_cast<const u8*>(table), indices.words()));
  }
  friend V look_up_floats(const f32* table, const V& indices) {
    const Words at = indices.words();
    return {Floats{table[at[0]], table[at[1]], table[at[2]], table[at[3]]}};
  }

  static void transpose(std::array<V, lanes>& rows) {
    const auto [a, b, c, d] = rows;
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < lanes; ++i)
      rows[i] = {Floats{a.raw[i], b.raw[i], c.raw[i], d.raw[i]}};
  }

 private:
  /// It is not inlined, because its copies would be most of the code of every format with levels.
  [[gnu::noinline]] static Words look_up(const u8* table, Words indices) {
    Words found{};
    TILEWRIGHT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      const auto byte = [&](int shift) {
        return std::uint32_t{table[indices[lane] >> shift & 0xff]} << shift;
      };
      found[lane] = byte(0) | byte(8) | byte(16) | byte(24);
    }
    return found;
  }
  static Words widen_halves(const void* address) {
    return __builtin_convertvector(tilewright::detail::read_unaligned<Halves>(address), Words);
  }
  static V of(Words words) { return {std::bit_cast<Floats>(words)}; }
  Words words() const { return std::bit_cast<Words>(raw); }
};

}  // namespace tilewright::arch
