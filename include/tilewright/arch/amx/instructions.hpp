#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "tilewright/arch/x86.hpp"
#include "tilewright/core/index.hpp"

#ifndef TILEWRIGHT_X86_STAND_IN

namespace tilewright::arch::detail {

/// Wraps AMX in assembly, because g++ 12's intrinsics do not declare all the memory they touch.
struct AmxInstructions {
  /// Asks Linux for permission to use the tile registers. Returns whether AMX can be used.
  static bool enable() {
    constexpr unsigned bf16_tile_int8 = 1U << 22 | 1U << 24 | 1U << 25;
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    static const bool granted = (ExtendedFeatures(0).edx & bf16_tile_int8) == bf16_tile_int8 &&
                                syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
    return granted;
  }

  static void configure(const void* configuration) {
    asm volatile("ldtilecfg (%0)" ::"r"(configuration) : "memory");
  }
  static void read_configuration(void* configuration) {
    asm volatile("sttilecfg (%0)" ::"r"(configuration) : "memory");
  }
  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
  }

  /// Loads a tile. `Passes` hints that the data is streamed and should not be kept in L1.
  template <int Tile, bool Passes = false>
  static void load(const void* address, Index row_bytes) {
    if constexpr (Passes) {
      asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(address), "r"(row_bytes), "i"(Tile)
                   : "memory");
    } else {
      asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(address), "r"(row_bytes), "i"(Tile)
                   : "memory");
    }
  }

  template <int Tile>
  static void store(void* address, Index row_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(address), "r"(row_bytes), "i"(Tile)
                 : "memory");
  }

  /// Adds the product of the signed bytes in Left and the unsigned bytes in Right to Sums.
  template <int Sums, int Left, int Right>
  static void dot_bytes() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  }

  template <int Sums, int Left, int Right>
  static void dot_bf16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  }
};

}  // namespace tilewright::arch::detail

#endif
