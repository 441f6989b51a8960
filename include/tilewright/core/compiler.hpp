#pragma once

/// For generic code on vectors. It has no target of its own, so it is fast only once it has been
/// inlined into `Target::enter`. `flatten` carries that on to a user's lambda under clang, whose
/// flattening is one level deep. Unoptimised, clang would also emit such a function by itself, with
/// instructions that it has no target for.
#if defined(__clang__) && defined(__OPTIMIZE__)
#define TILEWRIGHT_INLINE __attribute__((always_inline, flatten))
#else
#define TILEWRIGHT_INLINE
#endif

/// Unrolls a loop of constant length whole, so that the arrays it indexes can live in registers.
#if defined(__clang__)
#define TILEWRIGHT_UNROLL _Pragma("unroll")
#else
#define TILEWRIGHT_UNROLL _Pragma("GCC unroll 32")
#endif

namespace tilewright::detail {

/// Tells the core that this is a spin loop, so that it favours its other hardware thread.
inline void spin_hint() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace tilewright::detail
