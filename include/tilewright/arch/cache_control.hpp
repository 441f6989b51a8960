#pragma once

#include <span>

#include "tilewright/core/index.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tilewright::arch {

/// Has the compiler compute or load a value that nothing uses.
inline void keep_computed(Index value) { asm volatile("" : : "r"(value)); }

/// Prefetches a line into L2. g++ removes a call to a function that only prefetches, unless it goes
/// through this one.
inline void prefetch_for_later(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

/// Moves words out of every cache, and may zero them. It returns false if the CPU cannot.
inline bool evict([[maybe_unused]] std::span<Index> words) {
#if defined(__x86_64__)
  // These stores evict their lines, several times as fast as the baseline's flush does.
  for (Index& word : words) _mm_stream_si64(reinterpret_cast<long long*>(&word), 0);  // NOLINT
  _mm_mfence();
  return true;
#elif defined(__aarch64__) && defined(__linux__)
  for (std::size_t i = 0; i < words.size(); i += cache_line_bytes / sizeof(Index))
    asm volatile("dc civac, %0" : : "r"(&words[i]) : "memory");
  asm volatile("dsb ish" : : : "memory");
  return true;
#else
  return false;
#endif
}

}  // namespace tilewright::arch
