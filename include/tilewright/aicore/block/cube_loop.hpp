#pragma once

#include <deque>

#include "tilewright/aicore/block/row_loader.hpp"
#include "tilewright/aicore/block/tiling.hpp"

namespace tilewright::aicore::detail {

/// Records a cube core's main loop, for every built-in policy. Data moves from GM to L1, to L0A and
/// L0B, and to L0C, and each of those buffers is a Staged ring.
class CubeLoop {
 public:
  /// `blocks` must not be empty.
  static void record(Core& core, const Tiling& tiling, std::span<const Block> blocks) {
    CubeLoop loop(core, tiling, blocks);
    if (!core.check_room().ok()) return;
    for (const Block& block : blocks) loop.run(block);
    loop.finish();
  }

 private:
  /// One L1 tile of one block, which has been loaded but not yet multiplied.
  struct Step {
    const Block* block;
    Range depth;
    bool first;
    bool last;
  };

  CubeLoop(Core& core, const Tiling& tiling, std::span<const Block> blocks)
      : core_(core),
        tiling_(tiling),
        buffering_(tiling.buffering),
        l1_a_(ring("a_l1", Pipe::mte2, Pipe::mte1, tiling.a_stages(), Memory::l1,
                   l1_format(blocks[0].a.format), tiling.l1.m, tiling.a_depth)),
        l1_b_(ring("b_l1", Pipe::mte2, Pipe::mte1, buffering_.l1_stages, Memory::l1,
                   l1_format(blocks[0].b.format), tiling.l1.k, tiling.l1.n)),
        l0_a_(ring("a_l0", Pipe::mte1, Pipe::cube, buffering_.l0a_stages, Memory::l0a,
                   core.chip().l0a_format, tiling.l0.m, tiling.l0.k)),
        l0_b_(ring("b_l0", Pipe::mte1, Pipe::cube, buffering_.l0b_stages, Memory::l0b, Format::nZ,
                   tiling.l0.k, tiling.l0.n)),
        l0_c_(
            core, Pipe::cube, Pipe::fix, buffering_.l0c_stages,
            [&] {
              return core.allocate(Memory::l0c, sum_type(tiling.dtype), Format::zN, tiling.l1.m,
                                   tiling.l1.n, "sums");
            },
            buffering_.unit_flag ? Handshake::unit_flag : Handshake::flags) {
    if (std::ranges::any_of(blocks, [](const Block& block) { return block.bias.has_value(); })) {
      bias_loader_.emplace(core, Memory::bias, tiling.l1.n);
      bias_table_.emplace(core, Pipe::mte1, Pipe::cube, 1, [&] { return bias_loader_->table(); });
    }
  }

  /// Allocates a ring of operand tiles that the pipe `from` fills and the pipe `to` empties.
  Staged<> ring(const char* name, Pipe from, Pipe to, Index stages, Memory memory, Format format,
                Index rows, Index columns) const {
    return {core_, from, to, stages,
            [&] { return core_.allocate(memory, tiling_.dtype, format, rows, columns, name); }};
  }

  /// Loads each of a block's steps. Their multiplies lag by `preload_stages` steps, and may be left
  /// for the next block to issue.
  void run(const Block& block) {
    const Section section = core_.section("block", "A block of the output");
    const Range depth{0, block.a.columns()};
    // A block of depth 0 takes one step, so that its output is still written.
    const Index steps = std::max<Index>(ceil_div(depth.size, tiling_.l1.k), 1);
    for (Index turn = 0; turn < steps; ++turn) {
      const Section step = core_.section("step", "Load a step along K into L1");
      const Index position = (turn + block.first_step) % steps;
      load({&block, depth.part(position * tiling_.l1.k, tiling_.l1.k), turn == 0,
            turn + 1 == steps});
      multiply_pending(buffering_.preload_stages);
    }
    if (buffering_.across_blocks) return;
    multiply_pending(0);
    l1_b_.drain();
  }

  void load(const Step& step) {
    const Block& block = *step.block;
    if (!buffering_.resident_a) load_a(block.a.slice({0, block.a.rows()}, step.depth));
    l1_b_.produce([&](const Tile& stage) {
      const Tile b = block.b.slice(step.depth, {0, block.b.columns()});
      copy(core_, b, stage.corner_for(b));
    });
    if (buffering_.resident_a && !(resident_ && resident_->source.is_same_box(block.a))) {
      release_resident();
      load_a(block.a);
      resident_ = {block.a, l1_a_.receive()};
    }
    pending_.push_back(step);
  }

  void load_a(const Tile& a) {
    l1_a_.produce([&](const Tile& stage) {
      const bool by_rows =
          a.rows() <= most_rows_by_rows && a.format == Format::row && stage.format == Format::zN;
      (by_rows ? copy_by_rows : copy)(core_, a, stage.corner_for(a));
    });
  }

  /// Finishes the steps that read the resident tile of A, and frees its stage.
  void release_resident() {
    multiply_pending(0);
    if (std::exchange(resident_, std::nullopt)) l1_a_.release();
  }

  /// Multiplies the oldest loaded steps until only `left` remain.
  void multiply_pending(Index left) {
    for (; std::ssize(pending_) > left; pending_.pop_front()) multiply_step(pending_.front());
  }

  void multiply_step(const Step& step) {
    const Block& block = *step.block;
    const Section section = core_.section("multiply", "Multiply the oldest step in L1");
    const Range rows{0, block.a.rows()};
    const Range columns{0, block.b.columns()};
    std::optional<Tile> bias;
    if (step.first) sums_ = l0_c_.claim().slice(rows, columns);
    if (step.first && block.bias) {
      bias_table_->produce([&](const Tile& /*table*/) { bias = bias_loader_->load(*block.bias); });
      bias_table_->receive();
    }

    const Tile a = resident_ ? resident_->stage.slice(rows, step.depth)
                             : l1_a_.receive().slice(rows, {0, step.depth.size});
    multiply_l1_tiles(a, l1_b_.receive().slice({0, step.depth.size}, columns), step.first, bias);
    if (!resident_) l1_a_.release();
    l1_b_.release();

    if (bias) bias_table_->release();
    if (!step.last) return;
    const Section last = core_.section("write_out", "Write the block out");
    l0_c_.publish();
    l0_c_.consume([&](const Tile& /*stage*/) { block.write_out(sums_); });
  }

  /// Multiplies two L1 tiles into the current sums, one L0 tile at a time.
  void multiply_l1_tiles(const Tile& a, const Tile& b, bool first,
                         const std::optional<Tile>& bias) {
    const GemmShape l0 = tiling_.l0;
    const auto move = [&](Staged<>& ring, const Tile& from) {
      ring.produce([&](const Tile& stage) { copy(core_, from, stage.corner_for(from)); });
      return ring.receive().corner_for(from);
    };
    for (Index k = 0; k < std::max<Index>(a.columns(), 1); k += l0.k) {
      const Section section = core_.section("slice", "Move a slice to L0, and multiply it");
      const Range depth = Range{0, a.columns()}.part(k, l0.k);
      for (Index row = 0; row < a.rows(); row += l0.m) {
        const Range rows = Range{0, a.rows()}.part(row, l0.m);
        const Tile left = move(l0_a_, a.slice(rows, depth));
        for (Index column = 0; column < b.columns(); column += l0.n) {
          const Range columns = Range{0, b.columns()}.part(column, l0.n);
          MultiplyOptions options{.accumulate = !first || k > 0, .hf32 = tiling_.hf32};
          if (bias && k == 0) options.bias = bias->slice({0, 1}, columns);
          multiply(core_, left, move(l0_b_, b.slice(depth, columns)), sums_.slice(rows, columns),
                   options);
          l0_b_.release();
        }
        l0_a_.release();
      }
    }
  }

  void finish() {
    const Section section = core_.section("finish", "Finish, and leave no flag set");
    release_resident();
    for (Staged<>* ring : {&l1_a_, &l1_b_, &l0_a_, &l0_b_, &l0_c_}) ring->drain();
    if (!bias_loader_) return;
    bias_loader_->drain();
    bias_table_->drain();
  }

  /// A tile of A in GM, and the stage of L1 that keeps its copy.
  struct Resident {
    Tile source;
    Tile stage;
  };

  Core& core_;
  const Tiling& tiling_;
  const Buffering& buffering_;
  Staged<> l1_a_;
  Staged<> l1_b_;
  Staged<> l0_a_;
  Staged<> l0_b_;
  Staged<> l0_c_;
  std::optional<RowLoader> bias_loader_;
  std::optional<Staged<>> bias_table_;
  std::deque<Step> pending_;
  std::optional<Resident> resident_;
  Tile sums_;
};

}  // namespace tilewright::aicore::detail
