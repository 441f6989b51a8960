// g++ 12 does not see what AMX's loads read, and deletes the stores to it, so that ggml crashes. On
// a CPU with AMX, the scripts include this before each of llama.cpp's sources, which stay
// unchanged.
#pragma once

#if defined(__AMX_TILE__) && !defined(__clang__)
#include <immintrin.h>

#undef _tile_loadd
#define _tile_loadd(tile, base, stride)       \
  do {                                        \
    __asm__ volatile("" ::: "memory");        \
    _tile_loadd_internal(tile, base, stride); \
  } while (0)

#define _tile_loadconfig(config)                   \
  do {                                             \
    __asm__ volatile("" ::"r"(config) : "memory"); \
    (_tile_loadconfig)(config);                    \
  } while (0)
#endif
