#pragma once

#include <cmath>

#include "tilewright/arch/vector.hpp"

namespace tilewright::arch {

/// Four lanes in the compiler's own vector type: SSE2 on x86-64, and whatever else a CPU has.
struct PortableVector {
  using V = PortableVector;
  using Floats = f32 __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Halves = std::uint16_t __attribute__((vector_size(8)));

  static constexpr Index lanes = 4;
  Floats raw;

  static V splat(f32 x) { return {Floats{x, x, x, x}}; }

  static V load(const f32* address) { return {read<Floats>(address)}; }
  static V load(const bf16* address) { return of(widen(address) << 16); }
  static V load(const f16* address) {
    const Words halves = widen(address);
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

  static void transpose(std::array<V, lanes>& rows) {
    const auto [a, b, c, d] = rows;
    TILEWRIGHT_UNROLL
    for (std::size_t i = 0; i < lanes; ++i)
      rows[i] = {Floats{a.raw[i], b.raw[i], c.raw[i], d.raw[i]}};
  }

 private:
  template <class T>
  static T read(const void* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
  }
  static Words widen(const void* address) {
    return __builtin_convertvector(read<Halves>(address), Words);
  }
  static V of(Words words) { return {std::bit_cast<Floats>(words)}; }
  Words words() const { return std::bit_cast<Words>(raw); }
};

}  // namespace tilewright::arch
