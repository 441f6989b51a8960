#pragma once

#include "tilewright/block/repack.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/block/sum_slots.hpp"
#include "tilewright/schedule/one_of.hpp"
#include "tilewright/tile/quantized/byte_rows.hpp"

namespace tilewright::kernel::detail {

inline schedule::Grid grid_of(const block::Workload& work, GemmShape block, Index workers,
                              RuntimeSwizzle swizzle) {
  return {work.batches,
          ceil_div(work.shape.m, block.m),
          ceil_div(work.shape.n, block.n),
          std::max<Index>(1, ceil_div(work.shape.k, block.k)),
          workers,
          swizzle};
}

/// The elements that a work item covers.
struct Extent {
  Range rows;
  Range columns;
  Range depth;

  GemmShape shape() const { return {rows.size, columns.size, depth.size}; }
};

inline Extent extent_of(const schedule::WorkItem& item, GemmShape shape, GemmShape block) {
  return {Range{0, shape.m}.part(item.row * block.m, block.m),
          Range{0, shape.n}.part(item.column * block.n, block.n),
          Range{0, shape.k}.part(item.k_steps.begin * block.k, item.k_steps.size * block.k)};
}

/// Everything that has been decided about one product, and the memory that follows from it. The
/// workload and the grid are in the caller's terms, even if the loop is transposed.
struct GemmRecipe {
  Isa isa;
  block::Workload work;
  std::string_view pipeline;
  block::Blocking blocking;
  block::detail::ScratchLayout scratch;
  std::string_view schedule;
  int schedule_number;
  schedule::Grid grid;
  schedule::Outline outline;

  /// The name of the chip that it was planned for, if any. That replaces `isa`.
  std::string_view chip{};

  int workers() const { return static_cast<int>(std::min(grid.workers, outline.shares)); }

  /// Whether an operand is copied whole before any multiply. A prologue's copy does not count.
  bool prepares() const { return blocking.repack_a || blocking.repack_b || work.converts_a(); }

  double prepared_elements() const {
    const Index lines =
        (blocking.repack_a || work.converts_a() || work.prologue ? work.a.matrices * work.shape.m
                                                                 : 0) +
        (blocking.repack_b ? work.b.matrices * work.shape.n : 0);
    return static_cast<double>(lines) * static_cast<double>(work.shape.k);
  }

  Extent extent_of(const schedule::WorkItem& item) const {
    return detail::extent_of(item, work.shape, blocking.output_block());
  }

  /// Returns how many slots of partial sums each worker needs: 0 if the output carries the sums.
  Index own_slots() const {
    return block::detail::loop_workload(blocking, work).output_holds_sums ? 0 : outline.own_slots;
  }

  Index slot_bytes(Index slots) const {
    return block::detail::SumSlots::bytes(slots, blocking.block, work.products);
  }

  /// Returns the size of one worker's memory: the main loop's scratch, then its own slots.
  Index worker_bytes() const {
    return scratch.bytes() + round_up(slot_bytes(own_slots()), cache_line_bytes);
  }

  // All the workers share the copies that are prepared before any multiply: first what A's prologue
  // writes, then A, and then each B.

  Index prepared_a_offset() const {
    if (!work.prologue) return 0;
    const block::OperandForm copy{*work.prologue, block::Storage::rows, false, work.a.matrices};
    return block::detail::Repacked::bytes(work.shape.m, work.shape.k, copy);
  }

  Index prepared_b_offset(int product) const {
    using block::detail::Repacked;
    const auto [m, n, k] = work.shape;
    if (work.converts_a()) {
      const Index row_bytes = work.multiplies_bytes()
                                  ? tile::detail::ByteRows::most_row_bytes(k)
                                  : block::detail::spread_stride_bytes(k, DType::bf16);
      return prepared_a_offset() + work.a.matrices * m * row_bytes;
    }
    return prepared_a_offset() + (blocking.repack_a ? Repacked::bytes(m, k, work.a) : 0) +
           (blocking.repack_b ? product * Repacked::bytes(k, n, work.b) : 0);
  }

  Index prepared_bytes() const { return prepared_b_offset(work.products); }
};

}  // namespace tilewright::kernel::detail
