#pragma once

// AMX's instructions as Intel's manual defines them. Where the CPU would fault, this aborts.

#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tilewright/core/element.hpp"

namespace tilewright::test {

/// The bf16 units take subnormal operands and results as zero.
inline f32 flushed(f32 x) { return std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

inline f32 add_bf16_product(f32 sum, bf16 x, bf16 y) {
  return flushed(std::fma(flushed(f32(x)), flushed(f32(y)), flushed(sum)));
}

class AmxStandIn {
 public:
  /// By this thread.
  static inline thread_local Index products = 0;

  static bool enable() { return true; }

  static void configure(const void* configuration) {
    const auto* const bytes = static_cast<const u8*>(configuration);
    require(bytes[0] == 1, "the palette must be 1");
    for (std::size_t i = 1; i < 64; ++i) {
      const bool reserved = i < 16 || (i >= 32 && i < 48) || i >= 56;
      require(!reserved || bytes[i] == 0, "reserved bytes must be 0");
    }
    for (std::size_t i = 0; Tile & tile : tiles()) {
      tile = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8};
      require(tile.rows <= 16 && tile.row_bytes <= 64, "a tile has up to 16 rows of 64 bytes");
      require((tile.rows == 0) == (tile.row_bytes == 0), "a tile has both sizes, or neither");
      ++i;
    }
  }

  static void read_configuration(void* configuration) {
    auto* const bytes = static_cast<u8*>(std::memset(configuration, 0, 64));
    for (std::size_t i = 0; const Tile& tile : tiles()) {
      if (tile.rows > 0) bytes[0] = 1;
      bytes[16 + 2 * i] = static_cast<u8>(tile.row_bytes);
      bytes[48 + i++] = static_cast<u8>(tile.rows);
    }
  }

  static void release() { tiles() = {}; }

  template <int Number>
  static void zero() {
    std::memset(use(Number).data, 0, sizeof(Tile::data));
  }

  template <int Number, bool Passes = false>
  static void load(const void* address, Index stride) {
    Tile& tile = use(Number);
    for (Index row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.data[row], static_cast<const u8*>(address) + row * stride,
                  static_cast<std::size_t>(tile.row_bytes));
    }
  }

  template <int Number>
  static void store(void* address, Index stride) {
    const Tile& tile = use(Number);
    for (Index row = 0; row < tile.rows; ++row) {
      std::memcpy(static_cast<u8*>(address) + row * stride, tile.data[row],
                  static_cast<std::size_t>(tile.row_bytes));
    }
  }

  template <int Sums, int Left, int Right>
  static void dot_bytes() {
    multiply<std::uint32_t>(
        Sums, Left, Right, [](std::uint32_t sum, const u8* left, const u8* right, Index depth) {
          for (Index k = 0; k < 4 * depth; ++k)
            sum += static_cast<std::uint32_t>(static_cast<i8>(left[k]) * right[k / 4 * 64 + k % 4]);
          return sum;
        });
  }

  /// The even and the odd products are summed apart, and then added to each other and to the sum.
  template <int Sums, int Left, int Right>
  static void dot_bf16() {
    multiply<f32>(Sums, Left, Right, [](f32 sum, const u8* left, const u8* right, Index depth) {
      f32 halves[2] = {};
      for (Index k = 0; k < 2 * depth; ++k) {
        halves[k % 2] =
            add_bf16_product(halves[k % 2], detail::read_unaligned<bf16>(left + 2 * k),
                             detail::read_unaligned<bf16>(right + k / 2 * 64 + k % 2 * 2));
      }
      return flushed(flushed(sum) + flushed(halves[0] + halves[1]));
    });
  }

 private:
  struct Tile {
    Index rows = 0;
    Index row_bytes = 0;
    u8 data[16][64] = {};
  };

  static std::array<Tile, 8>& tiles() {
    static thread_local std::array<Tile, 8> registers;
    return registers;
  }

  static void require(bool holds, const char* rule) {
    if (holds) return;
    std::fprintf(stderr, "AMX would fault: %s\n", rule);
    std::abort();
  }

  static Tile& use(int number) {
    Tile& tile = tiles().at(static_cast<std::size_t>(number));
    require(tile.rows > 0, "a tile must be configured");
    require(tile.row_bytes % 4 == 0, "a row must be whole lanes");
    return tile;
  }

  /// `dot(sum, row, column, lanes)` gives each new sum.
  template <class Sum, class Dot>
  static void multiply(int sums_number, int left_number, int right_number, const Dot& dot) {
    require(
        sums_number != left_number && sums_number != right_number && left_number != right_number,
        "the three tiles must differ");
    Tile& sums = use(sums_number);
    const Tile& left = use(left_number);
    const Tile& right = use(right_number);
    require(sums.rows == left.rows && sums.row_bytes == right.row_bytes &&
                left.row_bytes == 4 * right.rows,
            "the tiles' shapes must agree");
    for (Index row = 0; row < sums.rows; ++row) {
      for (Index byte = 0; byte < sums.row_bytes; byte += 4) {
        u8* const sum = sums.data[row] + byte;
        detail::write_unaligned(sum,
                                dot(detail::read_unaligned<Sum>(sum), left.data[row],
                                    reinterpret_cast<const u8*>(right.data) + byte, right.rows));
      }
    }
    ++products;
  }
};

}  // namespace tilewright::test

namespace tilewright::arch::detail {
using AmxInstructions = test::AmxStandIn;
}
