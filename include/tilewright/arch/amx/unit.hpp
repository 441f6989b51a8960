#pragma once

#include "tilewright/arch/amx/instructions.hpp"
#include "tilewright/arch/byte_atom.hpp"

namespace tilewright::arch::detail {

/// The tile registers, set up for as long as it lives: 0-3 hold up to 32×32 sums, 4-5 their rows of
/// A, and 6-7 their two panels of B. T is i8 or bf16.
template <class T>
class AmxUnit {
  using Amx = AmxInstructions;

 public:
  static constexpr Index tile_rows = 16;
  static constexpr Index most_rows = 2 * tile_rows;
  static constexpr Index columns = 32;
  static constexpr Index most_depth = cache_line_bytes / bytes_of<T>;

  explicit AmxUnit(Index rows) : two_tall_(rows > tile_rows) {
    struct alignas(cache_line_bytes) {
      std::array<u8, 16> palette{1};
      std::array<std::uint16_t, 16> row_bytes{};
      std::array<u8, 16> rows{};
    } shapes;
    const auto shape = [&](std::size_t tile, Index height) {
      shapes.rows[tile] = static_cast<u8>(height);
      shapes.row_bytes[tile] = static_cast<std::uint16_t>(height > 0 ? cache_line_bytes : 0);
    };
    for (std::size_t half = 0; half < 2; ++half) {
      const Index height = Range{0, rows}.part(half == 0 ? 0 : tile_rows, tile_rows).size;
      shape(2 * half, height);
      shape(2 * half + 1, height);
      shape(4 + half, height);
      shape(6 + half, tile_rows);
    }
    Amx::configure(&shapes);
  }

  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;
  ~AmxUnit() { Amx::release(); }

  /// Two panels, in whole steps of `most_depth`. The sums are i32 or f32.
  void multiply(const BulkOperands& operands, void* sums, Index sum_row_bytes,
                bool accumulate) const {
    auto* const top = static_cast<std::byte*>(sums);
    start<0>(top, sum_row_bytes, accumulate);
    if (two_tall_) start<2>(top + tile_rows * sum_row_bytes, sum_row_bytes, accumulate);
    for (Index k = 0; k < operands.depth; k += most_depth) {
      const std::byte* const left = operands.activations + k * bytes_of<T>;
      const std::byte* const right = operands.quads + k * bytes_of<T> * 16;
      Amx::load<6>(right, cache_line_bytes);
      Amx::load<7>(right + operands.panel_bytes, cache_line_bytes);
      add<0, 4>(left, operands.row_bytes);
      if (two_tall_) add<2, 5>(left + tile_rows * operands.row_bytes, operands.row_bytes);
    }
    finish<0>(top, sum_row_bytes);
    if (two_tall_) finish<2>(top + tile_rows * sum_row_bytes, sum_row_bytes);
  }

 private:
  template <int Sums>
  static void start(const std::byte* sums, Index row_bytes, bool accumulate) {
    accumulate ? Amx::load<Sums>(sums, row_bytes) : Amx::zero<Sums>();
    accumulate ? Amx::load<Sums + 1>(sums + cache_line_bytes, row_bytes) : Amx::zero<Sums + 1>();
  }

  template <int Sums, int Left>
  static void add(const std::byte* rows, Index row_bytes) {
    Amx::load<Left>(rows, row_bytes);
    if constexpr (std::same_as<T, bf16>) {
      Amx::dot_bf16<Sums, Left, 6>();
      Amx::dot_bf16<Sums + 1, Left, 7>();
    } else {
      Amx::dot_bytes<Sums, Left, 6>();
      Amx::dot_bytes<Sums + 1, Left, 7>();
    }
  }

  template <int Sums>
  static void finish(std::byte* sums, Index row_bytes) {
    Amx::store<Sums>(sums, row_bytes);
    Amx::store<Sums + 1>(sums + cache_line_bytes, row_bytes);
  }

  bool two_tall_;
};

}  // namespace tilewright::arch::detail
