#pragma once

#include "tilewright/aicore/block/cube_loop.hpp"
#include "tilewright/aicore/block/policies.hpp"
#include "tilewright/aicore/kernel/finisher.hpp"
#include "tilewright/aicore/kernel/tasks.hpp"
#include "tilewright/aicore/tile/write_out.hpp"

namespace tilewright::aicore::detail {

/// Records the program of one cube core and its two vector cores. It runs the main loop over the
/// core's tasks, and routes each task's sums from L0C:
///
/// - A whole block with a simple epilogue goes straight to the output.
/// - Any other finished block goes to the two vector cores, half to each.
/// - A piece of a split block goes to its slot. When all cores have written their pieces, all
///   vector cores share the reductions, while the cube cores continue with their whole blocks.
class GroupKernel {
 public:
  /// All arguments are borrowed.
  GroupKernel(Program& program, Index number, const Tiling& tiling,
              std::span<const Reduction> reductions, std::span<const Completion> completions,
              Index strips)
      : program_(program),
        number_(number),
        cube_(program.cube(number)),
        tiling_(tiling),
        reductions_(reductions),
        completions_(completions),
        finishers_{Finisher(program.vector(number, 0), sums_type(), tiling.l1.n, strips),
                   Finisher(program.vector(number, 1), sums_type(), tiling.l1.n, strips)} {}

  /// Records the tasks. The group joins the reductions after the first `tasks_before_reductions`.
  void record(std::span<const Task> tasks, Index tasks_before_reductions, const OwnLoop& own_loop) {
    Index written = 0;
    std::vector<Block> blocks;
    for (const Task& task : tasks) {
      const auto write = [&, number = std::ssize(blocks)](const Tile& sums) {
        if (written++ != number)
          return cube_.fail("a main loop must write its blocks out once each, in their order");
        write_out_task(task, sums);
        if (written < std::ssize(tasks)) load_scales(nth(tasks, written));
        if (written == tasks_before_reductions) reduce();
      };
      Block& block = blocks.emplace_back(Block{task.a, task.b, write, task.first_step});
      if (task.is_whole() && task.placed->bias) block.bias = task.placed->bias->at(task.place);
    }
    if (!tasks.empty()) load_scales(tasks.front());
    if (tasks_before_reductions == 0) reduce();
    if (!blocks.empty()) (own_loop ? own_loop : OwnLoop(CubeLoop::record))(cube_, tiling_, blocks);
    if (written < std::ssize(tasks))
      cube_.fail("the main loop wrote out ", written, " of its ", tasks.size(), " blocks");

    const Section section = cube_.section("finish_ring", "Wait for the vector cores");
    if (scales_) scales_->drain();
    if (through_gm_) through_gm_->drain();
    if (through_ub_) through_ub_->drain();
    for (Finisher& finisher : finishers_) finisher.drain();
  }

 private:
  using Halves = std::array<Tile, 2>;

  DType sums_type() const { return sum_type(tiling_.dtype); }

  /// Loads a task's scales before its sums are ready. The unit flag overlaps only FIX's next
  /// operation with the multiply, and that must be the write-out.
  void load_scales(const Task& task) {
    if (!task.is_whole() || !task.placed->scales) return;
    if (!scales_) scales_.emplace(cube_, Memory::fixpipe, tiling_.l1.n);
    loaded_scales_ = scales_->load(task.placed->scales->at(task.place));
  }

  void write_out_task(const Task& task, const Tile& sums) {
    if (task.shared) return write_out(cube_, sums, *task.slot);
    if (task.slot) return accumulate_in_slot(task, sums);
    if (task.is_whole() && !task.placed->finishes_on_cube) return send_to_vector_cores(task, sums);

    // Partial sums accumulate in the output only if there is no epilogue, so `on_cube` is set.
    const CubeEpilogue& epilogue = *task.placed->product->on_cube;
    WriteOutOptions options{.scale = epilogue.scale, .relu = epilogue.relu, .add = task.continues};
    options.scales = std::exchange(loaded_scales_, std::nullopt);
    write_out(cube_, sums, task.placed->out.at(task.place), options);
    if (task.finishes)
      Completion(*task.placed->product, task.place)
          .count({&cube_, Pipe::fix}, task.place.rows.size);
  }

  /// Accumulates a block's sums in its slot. The vector cores read the slot directly, so a new
  /// block may reuse it only when they have finished.
  void accumulate_in_slot(const Task& task, const Tile& sums) {
    if (!task.continues) through_gm().drain();
    const auto write = [&](const Tile& /*stage*/) {
      write_out(cube_, sums, *task.slot, {.add = task.continues});
    };
    if (!task.finishes) return write({});
    const auto sections = begin_block();
    through_gm().produce(write);
    through_gm().consume([&](const Tile& /*stage*/) { finish(task, halves_of(*task.slot)); });
  }

  /// Sends a whole block to the vector cores, straight to UB if possible and otherwise through GM.
  void send_to_vector_cores(const Task& task, const Tile& sums) {
    const auto sections = begin_block();
    if (Staged<Halves>* const direct = through_ub()) {
      const Halves parts = halves_of(sums);
      const auto fitted = [&](const Halves& stage) {
        return Halves{stage[0].corner_for(parts[0]), stage[1].corner_for(parts[1])};
      };
      direct->produce([&](const Halves& stage) { write_out(cube_, sums, fitted(stage)); });
      direct->consume([&](const Halves& stage) { finish(task, fitted(stage)); });
      return;
    }
    through_gm().produce(
        [&](const Tile& stage) { write_out(cube_, sums, stage.corner_for(sums)); });
    through_gm().consume(
        [&](const Tile& stage) { finish(task, halves_of(stage.corner_for(sums))); });
  }

  std::array<Section, 2> begin_block() const {
    const char* const title = "Half of a block from the cube core";
    return {finishers_[0].core().section("block", title),
            finishers_[1].core().section("block", title)};
  }

  static Halves halves_of(const Tile& tile) {
    const auto half = [&](Index number) {
      return tile.slice(even_part(tile.rows(), 2, number), {0, tile.columns()});
    };
    return {half(0), half(1)};
  }

  void finish(const Task& task, const Halves& sums) {
    const Completion completion(*task.placed->product, task.place);
    for (Index half = 0; half < 2; ++half) {
      nth(finishers_, half)
          .finish(*task.placed, task.place, even_part(task.place.rows.size, 2, half),
                  {&nth(sums, half), 1}, completion);
    }
  }

  std::vector<Endpoint> vector_endpoints(Pipe pipe) const {
    return {{&finishers_[0].core(), pipe}, {&finishers_[1].core(), pipe}};
  }

  /// Returns the ring in GM that leads to the vector cores, and allocates it on first use.
  Staged<>& through_gm() {
    if (!through_gm_) {
      GlobalArray ring =
          program_.allocate("the ring to the vector cores", sums_type(), Format::row,
                            ArrayLayout(std::array{Index{2}, tiling_.l1.m, tiling_.l1.n}));
      ring.first.name = "ring";
      through_gm_.emplace(Endpoint{&cube_, Pipe::fix}, vector_endpoints(Pipe::mte2),
                          std::vector{ring.matrix(0), ring.matrix(1)});
    }
    return *through_gm_;
  }

  /// Returns the ring in UB, or null if the chip has no path to UB or half a block does not fit
  /// there.
  Staged<Halves>* through_ub() {
    const Index rows = tiling_.l1.m / 2;
    if (!through_ub_ && cube_.chip().l0c_to_ub > 0) {
      const auto half = [&](const Finisher& finisher) {
        return finisher.core().allocate(Memory::ub, sums_type(), Format::row, rows, tiling_.l1.n,
                                        "half");
      };
      const auto has_room = [&](const Finisher& finisher) {
        return finisher.core().free_bytes(Memory::ub) >= rows * tiling_.l1.n * bytes_of<f32>;
      };
      std::vector<Halves> stages;
      while (stages.size() < 2 && std::ranges::all_of(finishers_, has_room))
        stages.push_back({half(finishers_[0]), half(finishers_[1])});
      if (!stages.empty())
        through_ub_.emplace(Endpoint{&cube_, Pipe::fix}, vector_endpoints(Pipe::vector), stages);
    }
    return through_ub_ ? &*through_ub_ : nullptr;
  }

  /// Records this group's part of the reductions. The strips of all split blocks are assigned to
  /// the vector cores in turn.
  void reduce() {
    if (reductions_.empty()) return;
    // On an A2, a cube core can only signal both of its vector cores.
    for (const Finisher& finisher : finishers_) {
      const Section section =
          finisher.core().section("barrier", "Wait for every core's partial sums");
      order_once({&cube_, Pipe::fix}, {&finisher.core(), Pipe::scalar});
      finisher.core().barrier();
    }

    const Index height = finishers_[0].strip_rows();
    Index strip = 0;
    for (std::size_t i = 0; i < reductions_.size(); ++i) {
      const auto& [placed, place, slots] = reductions_[i];
      for (Index row = 0; row < place.rows.size; row += height) {
        const Index core = strip++ % (2 * program_.cube_cores());
        if (core / 2 != number_) continue;
        const Range rows = Range{0, place.rows.size}.part(row, height);
        std::vector<Tile> pieces;
        pieces.reserve(slots.size());
        for (const Tile& slot : slots) pieces.push_back(slot.slice(rows, {0, slot.columns()}));
        nth(finishers_, core % 2).finish(*placed, place, rows, pieces, completions_[i]);
      }
    }
  }

  Program& program_;
  Index number_;
  Core& cube_;
  const Tiling& tiling_;
  std::span<const Reduction> reductions_;
  std::span<const Completion> completions_;
  std::array<Finisher, 2> finishers_;
  std::optional<RowLoader> scales_;
  std::optional<Tile> loaded_scales_;
  std::optional<Staged<>> through_gm_;
  std::optional<Staged<Halves>> through_ub_;
};

}  // namespace tilewright::aicore::detail
