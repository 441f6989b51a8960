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

  friend f32 max_lanes(const V& x) { return vmaxvq_f32(x.raw); }

  int32x4_t integers() const { return vreinterpretq_s32_f32(raw); }
  static V of(int32x4_t integers) { return {vreinterpretq_f32_s32(integers)}; }

  template <Byte T>
  static V widen(const T* address) {
    const uint32x2_t four = vdup_n_u32(tilewright::detail::read_unaligned<std::uint32_t>(address));
    if constexpr (std::same_as<T, i8>) {
      return of(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(four)))));
    } else {
      return of(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(four)))));
    }
  }
  void store_low_bytes(void* address) const {
    const uint16x4_t halves = vmovn_u32(words());
    const uint8x8_t twice = vmovn_u16(vcombine_u16(halves, halves));
    tilewright::detail::write_unaligned(address, vget_lane_u32(vreinterpret_u32_u8(twice), 0));
  }
  V shifted(int left) const { return of(left < 0 ? words() >> -left : words() << left); }
  friend V add_words(const V& x, const V& y) { return of(vaddq_u32(x.words(), y.words())); }
  friend V words_to_floats(const V& x) { return {vcvtq_f32_s32(x.integers())}; }
  friend V floats_to_words(const V& x) { return of(vcvtnq_s32_f32(x.raw)); }
  friend V look_up_bytes(const void* table, const V& indices) {
    return {vreinterpretq_f32_u8(
        vqtbl1q_u8(vld1q_u8(bytes(table)), vreinterpretq_u8_f32(indices.raw)))};
  }
  friend V look_up_floats(const f32* table, const V& indices) {
    const uint32x4_t places = vmlaq_n_u32(vdupq_n_u32(0x03020100), indices.words(), 0x04040404);
    return {
        vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(bytes(table)), vreinterpretq_u8_u32(places)))};
  }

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
