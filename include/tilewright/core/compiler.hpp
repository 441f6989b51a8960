#pragma once

/// Marks generic vector code, which has no target attribute and so is fast only once inlined into
/// `Target::enter`. clang flattens only one level deep, so `flatten` is repeated here to reach a
/// user's lambda. Unoptimised builds omit both attributes, because clang would also emit the
/// function by itself, with instructions that its target lacks.
#if defined(__clang__) && defined(__OPTIMIZE__)
#define TILEWRIGHT_INLINE __attribute__((always_inline, flatten))
#else
#define TILEWRIGHT_INLINE
#endif

/// Fully unrolls a loop of constant length, so that the arrays it indexes can live in registers.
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
