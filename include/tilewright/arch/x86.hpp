#pragma once

#include <cpuid.h>
#include <immintrin.h>

// Compiler and CPU support for the targets beyond AVX2. The tests substitute a header that defines
// all this, and those targets' intrinsics, in plain C++, so that they run on any x86-64 machine.

#ifdef TILEWRIGHT_X86_STAND_IN
#include TILEWRIGHT_X86_STAND_IN
#else

#define TILEWRIGHT_AVX512_AND(more) \
  __attribute__((target("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl" more)))
#define TILEWRIGHT_AVX512 TILEWRIGHT_AVX512_AND("")
#define TILEWRIGHT_AVX512_VNNI TILEWRIGHT_AVX512_AND(",avx512vnni")
#define TILEWRIGHT_AVX512_BF16 TILEWRIGHT_AVX512_AND(",avx512vnni,avx512bf16")
#define TILEWRIGHT_AVX_VNNI __attribute__((target("avx2,fma,f16c,avxvnni")))

#define TILEWRIGHT_CPU_HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature) != 0)
#define TILEWRIGHT_PIN_VECTOR(value) asm("" : "+v"(value))
#define TILEWRIGHT_ADD_PRODUCT(sum, x, y) \
  asm("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(x), "v"(y))

namespace tilewright::arch::detail {

/// Reads CPUID leaf 7, for features that `__builtin_cpu_supports` lacks in some compilers. CPUID is
/// slow in a virtual machine.
struct ExtendedFeatures {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit ExtendedFeatures(unsigned subleaf) {
    __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

inline bool cpu_has_avx_vnni() {
  static const bool has = (ExtendedFeatures(1).eax >> 4 & 1) != 0;
  return has;
}

}  // namespace tilewright::arch::detail

#endif
