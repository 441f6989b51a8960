#pragma once

#include "tilewright/aicore/arch/program.hpp"
#include "tilewright/aicore/block/staged.hpp"
#include "tilewright/aicore/tile/copy.hpp"

namespace tilewright::aicore::detail {

/// Records a first pass in which the vector cores copy operands to aligned rows, which can be read
/// from GM at full speed.
class Padding {
 public:
  explicit Padding(Program& program) : program_(program) {}

  /// Returns an aligned copy of `source`, or `source` itself if a copy would be no faster.
  GlobalArray aligned(std::string_view name, const GlobalArray& source) {
    const Tile& first = source.first;
    const bool by_rows = first.format == Format::row;
    const Index stride = source.batch.stride(by_rows ? 1 : 0) * element_bytes(first.dtype);
    const bool contiguous = std::abs(source.batch.stride(by_rows ? 0 : 1)) <= 1;
    if (is_fractal(first.format) || first.empty() || (contiguous && stride % aligned_bytes == 0))
      return source;

    const GlobalArray padded =
        program_.allocate(name, first.dtype, first.format, source.batch, aligned_bytes);
    const Index length = piece_bytes / piece_lines / element_bytes(first.dtype);
    const Index height = by_rows ? piece_lines : length;
    const Index width = by_rows ? length : piece_lines;
    const Tile largest = first.slice({0, height}, {0, width});
    for (Index matrix = 0; matrix < source.batch.batch_count(); ++matrix) {
      for (Index row = 0; row < first.rows(); row += height) {
        for (Index column = 0; column < first.columns(); column += width) {
          const Place piece{source.batch.batch_index(matrix), first.box_rows.part(row, height),
                            first.box_columns.part(column, width)};
          copy_piece(source.at(piece), padded.at(piece), largest);
        }
      }
    }
    return padded;
  }

  /// Makes every cube core wait for all the copies.
  void finish() {
    if (pieces_ == 0) return;
    for (Index number = 0; number < 2 * program_.cube_cores(); ++number) {
      Core& core = vector_core(number);
      const Section section = core.section("barrier", "Wait for every core's copies");
      if (number < std::ssize(rings_)) {
        nth(rings_, number).drain();
        order_once({&core, Pipe::mte3}, {&core, Pipe::scalar});
      }
      core.barrier();
      // On an A2, a cube core can only wait for both of its vector cores.
      order_once({&core, Pipe::mte3}, {&program_.cube(number / 2), Pipe::mte2});
    }
  }

 private:
  static constexpr Index piece_bytes = 16 << 10;
  static constexpr Index piece_lines = 16;

  Core& vector_core(Index number) { return program_.vector(number / 2, number % 2); }

  /// Copies one piece through the UB of the next vector core in turn, in the room of the `largest`.
  void copy_piece(const Tile& from, const Tile& to, const Tile& largest) {
    const Index number = pieces_++ % (2 * program_.cube_cores());
    Core& core = vector_core(number);
    if (number == std::ssize(rings_)) {
      rings_.emplace_back(core, Pipe::mte2, Pipe::mte3, 4, [&] {
        return core.allocate(Memory::ub, DType::u8, Format::row, 1, piece_bytes, "piece");
      });
    }
    const Section section = core.section("piece", "Copy a piece of an operand to aligned rows");
    const auto held = [&](const Tile& stage) { return stage.holding(largest).corner_for(from); };
    nth(rings_, number).produce([&](const Tile& stage) { copy(core, from, held(stage)); });
    nth(rings_, number).consume([&](const Tile& stage) { copy(core, held(stage), to); });
  }

  Program& program_;
  std::vector<Staged<>> rings_;
  Index pieces_ = 0;
};

}  // namespace tilewright::aicore::detail
