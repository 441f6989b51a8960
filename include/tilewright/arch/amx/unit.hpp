#pragma once

#include "tilewright/arch/amx/instructions.hpp"
#include "tilewright/arch/byte_atom.hpp"

namespace tilewright::arch::detail {

/// Configures the tile registers for its lifetime. Tiles 0-3 hold up to 32×32 sums, 4-5 the rows of
/// A, and 6-7 two panels of B. T is i8 or bf16.
template <class T>
class AmxUnit {
 public:
  static constexpr Index tile_size = 16;
  static constexpr Index most_rows = 2 * tile_size;
  static constexpr Index most_columns = 2 * tile_size;
  static constexpr Index most_depth = cache_line_bytes / bytes_of<T>;

  /// The arguments are the shape of one step. `depth` must fill whole 4-byte lanes.
  AmxUnit(Index rows, Index columns, Index depth) {
    AmxInstructions::read_configuration(&before_);
    Configuration shapes;
    const auto shape = [&](Index tile, Index height, Index lanes) {
      if (height == 0 || lanes == 0) return;
      shapes.rows.data()[tile] = static_cast<u8>(height);
      shapes.row_bytes.data()[tile] = static_cast<std::uint16_t>(lanes * lane_bytes);
    };
    const auto half = [](Index size, Index which) {
      return Range{0, size}.part(which * tile_size, tile_size).size;
    };
    const Index lanes = depth * bytes_of<T> / lane_bytes;
    for (Index i = 0; i < 2; ++i) {
      shape(2 * i, half(rows, i), half(columns, 0));
      shape(2 * i + 1, half(rows, i), half(columns, 1));
      shape(4 + i, half(rows, i), lanes);
      shape(6 + i, lanes, half(columns, i));
    }
    AmxInstructions::configure(&shapes);
  }

  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;

  /// Restores the previous configuration, because some libraries, such as ggml, configure a
  /// thread's tiles once and fault if that is undone.
  ~AmxUnit() {
    before_.palette[0] != 0 ? AmxInstructions::configure(&before_) : AmxInstructions::release();
  }

 private:
  static constexpr Index lane_bytes = 4;

  struct alignas(cache_line_bytes) Configuration {
    std::array<u8, 16> palette{1};
    std::array<std::uint16_t, 16> row_bytes{};
    std::array<u8, 16> rows{};
  };

  Configuration before_;
};

/// Multiplies bf16 into f32 sums, which stay in the tiles from `start` to `finish`.
class AmxBf16Unit : public AmxUnit<bf16> {
  using Amx = AmxInstructions;

 public:
  AmxBf16Unit(Index rows, Index columns, Index depth)
      : AmxUnit(rows, columns, depth), tall_(rows > tile_size), wide_(columns > tile_size) {}

  void start(const f32* sums, Index stride, bool from_zero) const {
    for_each_sum(stride, [&]<int Tile>(Index offset) {
      from_zero ? Amx::zero<Tile>() : Amx::load<Tile>(sums + offset, stride * bytes_of<f32>);
    });
  }

  /// Multiplies one step. A stays in L1 if KeepsA, and otherwise B; the other is streamed.
  template <bool KeepsA>
  void step(const bf16* a, Index row_stride, const bf16* b, Index panel_stride) const {
    Amx::load<4, !KeepsA>(a, row_stride * bytes_of<bf16>);
    Amx::load<6, KeepsA>(b, cache_line_bytes);
    Amx::dot_bf16<0, 4, 6>();
    if (tall_) {
      Amx::load<5, !KeepsA>(a + tile_size * row_stride, row_stride * bytes_of<bf16>);
      Amx::dot_bf16<2, 5, 6>();
    }
    if (!wide_) return;
    Amx::load<7, KeepsA>(b + panel_stride, cache_line_bytes);
    Amx::dot_bf16<1, 4, 7>();
    if (tall_) Amx::dot_bf16<3, 5, 7>();
  }

  void finish(f32* sums, Index stride) const {
    for_each_sum(stride, [&]<int Tile>(Index offset) {
      Amx::store<Tile>(sums + offset, stride * bytes_of<f32>);
    });
  }

 private:
  template <class Function>
  void for_each_sum(Index stride, const Function& function) const {
    function.template operator()<0>(0);
    if (tall_) function.template operator()<2>(tile_size * stride);
    if (wide_) function.template operator()<1>(tile_size);
    if (tall_ && wide_) function.template operator()<3>(tile_size * stride + tile_size);
  }

  bool tall_;
  bool wide_;
};

/// Multiplies runs of 16 rows of bytes by two panels. Consecutive runs alternate between two sets
/// of tiles, so that one can be multiplied while the previous one is stored.
class AmxByteUnit : AmxUnit<i8> {
  using Amx = AmxInstructions;

 public:
  static constexpr Index rows = tile_size;
  static constexpr Index shortest_run = 32;
  static constexpr bool has_own_registers = true;

  explicit AmxByteUnit(Index run)
      : AmxUnit(most_rows, most_columns, std::min(run, most_depth)),
        step_(std::min(run, most_depth)) {}

  /// Starts a run. A short last run is read to the end of its step, so pad A with zeros.
  void begin(Index number, const MatrixUnitOperands& operands) const {
    number % 2 == 0 ? multiply<0, 4>(operands) : multiply<2, 5>(operands);
  }

  /// Stores a run's 16×32 dot products. Call it before beginning run `number` + 2.
  template <Vector V>
  requires(V::lanes == tile_size) static void collect(Index number, V (&dots)[rows][2]) {
    number % 2 == 0 ? store<0>(dots) : store<2>(dots);
  }

 private:
  template <int Sums, int Left>
  void multiply(const MatrixUnitOperands& operands) const {
    Amx::zero<Sums>();
    Amx::zero<Sums + 1>();
    for (Index k = 0; k < operands.depth; k += step_) {
      Amx::load<Left>(operands.activations + k, operands.row_bytes);
      Amx::load<6>(operands.quads + k * tile_size, cache_line_bytes);
      Amx::dot_bytes<Sums, Left, 6>();
      Amx::load<7>(operands.quads + k * tile_size + operands.panel_bytes, cache_line_bytes);
      Amx::dot_bytes<Sums + 1, Left, 7>();
    }
  }

  template <int Sums>
  static void store(auto& dots) {
    Amx::store<Sums>(&dots[0][0], sizeof dots[0]);
    Amx::store<Sums + 1>(&dots[0][1], sizeof dots[0]);
  }

  Index step_;
};

}  // namespace tilewright::arch::detail
