// A main loop of your own for the AI Core model, and what the model says when a wait is missing.

#include <cstdio>
#include <vector>

#include "tilewright/aicore.hpp"

namespace aicore = tw::aicore;
using aicore::Format;
using aicore::Memory;
using aicore::Pipe;
using aicore::Tile;

// Two stages in L1, and one in L0, which takes a whole L1 tile. On a CPU it is Pingpong.
struct PlainLoop : tw::pipeline::Pingpong {
  bool forgets_a_wait = false;

  void chip_loop(aicore::Core& cube, const aicore::Tiling& tiling,
                 std::span<const aicore::Block> blocks) const {
    const tw::GemmShape tile = tiling.l1;
    const auto allocate = [&](Memory a, Format a_format, Memory b, Format b_format) {
      return std::pair(cube.allocate(a, tiling.dtype, a_format, tile.m, tile.k),
                       cube.allocate(b, tiling.dtype, b_format, tile.k, tile.n));
    };
    using Operands = aicore::Staged<std::pair<Tile, Tile>>;
    Operands l1(cube, Pipe::mte2, Pipe::mte1, 2,
                [&] { return allocate(Memory::l1, Format::zN, Memory::l1, Format::zN); });
    Operands l0(cube, Pipe::mte1, Pipe::cube, 1, [&] {
      return allocate(Memory::l0a, cube.chip().l0a_format, Memory::l0b, Format::nZ);
    });
    const Tile l0c = cube.allocate(Memory::l0c, tw::DType::f32, Format::zN, tile.m, tile.n);

    for (const aicore::Block& block : blocks) {
      const Tile sums = l0c.slice({0, block.a.rows()}, {0, block.b.columns()});
      for (tw::Index k = 0; k == 0 || k < block.a.columns(); k += tile.k) {  // Depth 0 gives zeros.
        const tw::Range depth = tw::Range{0, block.a.columns()}.part(k, tile.k);
        const Tile a = block.a.slice({0, block.a.rows()}, depth);
        const Tile b = block.b.slice(depth, {0, block.b.columns()});
        const auto copy_both = [&](const auto& from, const auto& to) {
          aicore::copy(cube, from.first.corner_for(a), to.first.corner_for(a));
          aicore::copy(cube, from.second.corner_for(b), to.second.corner_for(b));
        };
        l1.produce([&](const auto& stage) { copy_both(std::pair(a, b), stage); });
        l1.consume(
            [&](const auto& from) { l0.produce([&](const auto& to) { copy_both(from, to); }); });
        l0.consume([&](const auto& stage) {
          aicore::multiply(cube, stage.first.corner_for(a), stage.second.corner_for(b), sums,
                           {.accumulate = k > 0});
        });
      }
      // A Staged would do this too.
      cube.set(Pipe::cube, Pipe::fix, 0);
      if (!forgets_a_wait) cube.wait(Pipe::cube, Pipe::fix, 0);
      block.write_out(sums);
      cube.set(Pipe::fix, Pipe::cube, 0);
      cube.wait(Pipe::fix, Pipe::cube, 0);
    }
    l1.drain();
    l0.drain();
  }
};

int main() {
  using Gemm = tw::Gemm<tw::f16, tw::f16, tw::f32>::with<PlainLoop>::with<tw::arch::AtlasA2>;
  constexpr tw::Index size = 300;
  const std::vector<tw::f16> ones(size * size, tw::f16(1));
  const auto operand = tw::row_major(ones.data(), size, size);

  for (const bool forgets_a_wait : {false, true}) {
    std::vector<tw::f32> out(size * size);
    aicore::Report report;
    const aicore::Options on_chip{.report = &report};
    const Gemm gemm({.choice = {.block = tw::GemmShape{128, 128, 128}}, .on_chip = &on_chip},
                    {{}, forgets_a_wait});
    const tw::Status status = gemm.run(operand, operand, tw::row_major(out.data(), size, size));
    if (status.ok())
      std::printf("last = %.0f, in %.1f modelled µs\n", out.back(), report.microseconds);
    if (!status.ok()) std::printf("%s\n", status.message().c_str());
  }
}
