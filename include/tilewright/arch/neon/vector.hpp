#pragma once

#include <arm_neon.h>

#include "tilewright/arch/vector.hpp"

namespace tilewright::arch {

/// NEON is part of the AArch64 baseline, so these operations need no `target` attribute.
struct NeonVector {
  using V = NeonVector;

  static constexpr Index lanes = 4;
  float32x4_t raw;

  static V splat(f32 x) { return {vdupq_n_f32(x)}; }

  static V load(const f32* address) { return {vreinterpretq_f32_u8(vld1q_u8(bytes(address)))}; }
  static V load(const f16* address) {
    return {vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(bytes(address))))};
  }
  static V load(const bf16* address) {
    return of(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(bytes(address))), 16));
  }

  void store(f32* address) const { vst1q_u8(bytes(address), vreinterpretq_u8_f32(raw)); }
  void store(f16* address) const {
    vst1_u8(bytes(address), vreinterpret_u8_f16(vcvt_f16_f32(raw)));
  }
  void store(bf16* address) const {
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(words(), 16), vdupq_n_u32(1));
    const V rounded = of(vaddq_u32(vaddq_u32(words(), vdupq_n_u32(0x7fff)), odd));
    const V quiet_nan = of(vorrq_u32(words(), vdupq_n_u32(0x400000)));
    const uint16x4_t halves = vshrn_n_u32(if_equal(*this, *this, rounded, quiet_nan).words(), 16);
    vst1_u8(bytes(address), vreinterpret_u8_u16(halves));
  }

  friend V operator+(const V& x, const V& y) { return {vaddq_f32(x.raw, y.raw)}; }
  friend V operator-(const V& x, const V& y) { return {vsubq_f32(x.raw, y.raw)}; }
  friend V operator*(const V& x, const V& y) { return {vmulq_f32(x.raw, y.raw)}; }
  friend V operator/(const V& x, const V& y) { return {vdivq_f32(x.raw, y.raw)}; }
  friend V multiply_add(const V& x, const V& y, const V& z) {
    return {vfmaq_f32(z.raw, x.raw, y.raw)};
  }
  friend V square_root(const V& x) { return {vsqrtq_f32(x.raw)}; }

  friend V at_most(const V& x, const V& bound) { return {vminq_f32(x.raw, bound.raw)}; }
  friend V at_least(const V& x, const V& bound) { return {vmaxq_f32(x.raw, bound.raw)}; }
  friend V if_less(const V& x, const V& y, const V& then, const V& otherwise) {
    return {vbslq_f32(vcltq_f32(x.raw, y.raw), then.raw, otherwise.raw)};
  }
  friend V if_equal(const V& x, const V& y, const V& then, const V& otherwise) {
    return {vbslq_f32(vceqq_f32(x.raw, y.raw), then.raw, otherwise.raw)};
  }

  friend V operator&(const V& x, const V& y) { return of(vandq_u32(x.words(), y.words())); }
  friend V operator|(const V& x, const V& y) { return of(vorrq_u32(x.words(), y.words())); }
  friend V operator^(const V& x, const V& y) { return of(veorq_u32(x.words(), y.words())); }
  template <int Bits>
  V shift_left() const {
    return of(vshlq_n_u32(words(), Bits));
  }
  template <int Bits>
  V shift_right() const {
    return of(vshrq_n_u32(words(), Bits));
  }

  friend f32 sum_lanes(const V& x) { return vaddvq_f32(x.raw); }

  static void transpose(std::array<V, lanes>& rows) {
    const float32x4x2_t even = vzipq_f32(rows[0].raw, rows[2].raw);
    const float32x4x2_t odd = vzipq_f32(rows[1].raw, rows[3].raw);
    const float32x4x2_t left = vzipq_f32(even.val[0], odd.val[0]);
    const float32x4x2_t right = vzipq_f32(even.val[1], odd.val[1]);
    rows = {V{left.val[0]}, V{left.val[1]}, V{right.val[0]}, V{right.val[1]}};
  }

 private:
  static const std::uint8_t* bytes(const void* address) {
    return static_cast<const std::uint8_t*>(address);
  }
  static std::uint8_t* bytes(void* address) { return static_cast<std::uint8_t*>(address); }
  static V of(uint32x4_t words) { return {vreinterpretq_f32_u32(words)}; }
  uint32x4_t words() const { return vreinterpretq_u32_f32(raw); }
};

}  // namespace tilewright::arch
