#pragma once

#include <immintrin.h>

// The tests name a header that defines the AVX-512 intrinsics in plain C++, and the three macros
// below, so that this target can run on any x86-64 machine.
#ifdef TILEWRIGHT_AVX512_STAND_IN
#include TILEWRIGHT_AVX512_STAND_IN
#else
#define TILEWRIGHT_AVX512 \
  __attribute__((target("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")))
#define TILEWRIGHT_AVX512_BF16 \
  __attribute__((target("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")))
#define TILEWRIGHT_CPU_HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature) != 0)
#endif
