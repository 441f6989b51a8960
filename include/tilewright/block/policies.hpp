#pragma once

#include "tilewright/block/pipeline.hpp"
#include "tilewright/tile/quantized/stream.hpp"

// The pipeline policies. Their sizes are measured optima; docs/figures has what each gains.

namespace tilewright::pipeline {
namespace detail {

/// The size of the packed panel that a worker sweeps. A narrow register tile reads it slowly enough
/// to be fed from L3; a wide one needs it in L2.
inline Index panel_elements(const Machine& machine) {
  const Index l2 = machine.caches.l2_share();
  const Index l3_share = machine.caches.l3 / (4 * Index{machine.threads});
  const Index bytes = machine.has_wide_tile() ? l2 / 2 : std::clamp(l3_share, l2 / 2, 4 * l2);
  return bytes / element_bytes(machine.operand);
}

/// Whether B or the output is too large to stay in L2.
inline bool outgrows_l2(const Workload& work, const Machine& machine) {
  const auto [m, n, k] = work.shape;
  const Index limit = machine.caches.l2_share() / std::max<Index>(work.batches, 1);
  return work.b_exceeds_l2 || n * k * element_bytes(work.b.dtype) > limit ||
         m * n * bytes_of<f32> > limit;
}

/// Up to this many rows read a packed B in place, one narrow block at a time.
inline constexpr Index most_passing_rows = 160;

/// A wide tile that widens B in registers spends a seventh of its time on that. With enough rows, a
/// widened copy costs less.
inline bool repays_widening(const Workload& work, const Machine& machine) {
  return block::detail::widens_packed_b(work, machine) &&
         work.shape.m > machine.cpu->most_widening_rows;
}

/// Enough rows that packing B is about 1% of a block's time.
inline constexpr Index most_block_rows = 1056;

}  // namespace detail

/// For operands that fit in L1 or nearly: no packing, no prefetching, no allocation, and one thread
/// to a product. An operand that the multiply cannot read as it is stored passes through the stack.
struct Small {
  static constexpr std::string_view name = "small";

  static bool suits(const Workload& work, const Machine& machine) {
    constexpr Index cycles_worth_dividing = 12000;
    const auto [m, n, k] = work.shape;
    const Index limit = machine.caches.l1 / bytes_of<f32>;
    return !work.encoding && std::max({m, n, k}) <= limit && n * k <= limit &&
           m * n * k <= cycles_worth_dividing * 2 * machine.multiply_adds;
  }

  static Blocking blocking(const Workload& work, const Machine& /*machine*/) {
    // With these sizes, the scratch memory fits on the stack.
    constexpr GemmShape stack_block{24, 64, 128};
    const auto [m, n, k] = work.shape;
    const bool in_place = work.b.storage == Storage::rows || work.b.storage == Storage::panels ||
                          (work.b.storage == Storage::columns && m <= 4 && !work.batch_invariant);
    const bool one_strip = work.output_holds_sums && work.a.storage == Storage::rows &&
                           work.a.dtype == DType::f32 && work.b.dtype == DType::f32;
    const bool keeps_no_sums = work.output_holds_sums || (k <= stack_block.k && work.products == 1);
    const GemmShape block{
        keeps_no_sums ? std::max<Index>(m, 1) : stack_block.m,
        in_place && work.output_holds_sums ? std::max<Index>(n, 1) : stack_block.n, stack_block.k};
    return {.block = block,
            .strip_rows = one_strip ? block.m : stack_block.m,
            .staging = in_place ? Staging::in_place : Staging::one_buffer,
            .undivided = true};
  }
};

/// For too few rows to repay a copy of B: it is streamed from memory in long runs, and decoded in
/// registers.
struct FewRows {
  static constexpr std::string_view name = "few_rows";

  static bool suits(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    if (work.encoding || work.b.storage == Storage::scattered) return false;
    if (detail::repays_widening(work, machine)) return false;
    if (work.b.storage == Storage::columns) return m <= 32 || n <= 6;
    if (work.b.storage == Storage::panels || is_narrow(work)) return m <= detail::most_passing_rows;
    return m <= (machine.has_wide_tile() ? 48 : 32);
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    const GemmShape block = largest_block(work, machine);
    const Storage storage = work.b.storage;
    if (takes_two_streams(work, machine)) {
      return {.block = block,
              .strip_rows = most_rows,
              .staging = Staging::in_place,
              .finishes_whole = true,
              .two_streams = true};
    }
    // A single pass reads B at an even pace, which the hardware prefetches better than software.
    const Index even_rows =
        storage != Storage::rows && machine.has_wide_tile() ? machine.tile_rows : 2;
    const bool even_pace = storage == Storage::columns || m <= even_rows;
    const bool shallow_steps = storage == Storage::rows && !is_narrow(work);
    return {.block = block,
            .strip_rows = round_up(most_rows, machine.matrix_unit_rows),
            .staging = storage == Storage::scattered ? Staging::one_buffer : Staging::in_place,
            .prefetch = !even_pace && detail::outgrows_l2(work, machine),
            .copy_a = m > machine.tile_rows && block.k >= k && n >= 1024,
            // Two passes are too few to repay a copy.
            .private_sums = shallow_steps && k > 2 * block.k};
  }

 private:
  static constexpr Index most_rows = 66;

  /// Whether B's rows are so short that it is nearly as compact as a packed B.
  static bool is_narrow(const Workload& work) { return work.shape.n <= 128; }

  static bool takes_two_streams(const Workload& work, const Machine& machine) {
    // Weights that fast maths must round go through a buffer.
    const bool is_read_in_place = machine.operand == DType::f32 || machine.operand == work.b.dtype;
    return machine.cpu->reads_floats_in_two_streams && is_read_in_place &&
           work.b.storage == Storage::panels && work.shape.m <= arch::most_two_stream_rows &&
           detail::outgrows_l2(work, machine);
  }

  static GemmShape largest_block(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    if (work.b.storage == Storage::scattered) return {most_rows, 64, 512};
    if (takes_two_streams(work, machine)) {
      // The streams are as long as a block's halves.
      const Index columns = ceil_div(4 << 20, std::max<Index>(k, 1) * element_bytes(work.b.dtype));
      return {most_rows, std::min<Index>(round_up(columns, machine.tile_width), 4096), 16384};
    }
    if (work.b.storage == Storage::rows) {
      if (is_narrow(work)) return {most_rows, 128, 1024};
      // Each row of B is a stream, and long rows may share cache sets, so steps are shallow. A wide
      // tile takes deeper steps, because it reads and writes many sums in each.
      const bool wide = machine.has_wide_tile();
      if (m > 2) return {most_rows, 2048, wide && m > 8 ? 48 : 16};
      return {most_rows, 4096, wide ? 8 : 4};
    }
    if (work.b.storage == Storage::panels && machine.has_wide_tile() && m > machine.tile_rows) {
      // Each tile of rows passes over the step's B, so it must stay in L2 beside the next.
      const Index depth =
          std::max<Index>(machine.caches.l2_share() / (5 * machine.tile_width * bytes_of<f32>) / 64,
                          4) *
          64;
      if (k > depth) return {3 * most_rows, machine.tile_width, depth};
    }
    if (work.b.storage == Storage::panels && !machine.has_wide_tile() && m > 2 &&
        m <= machine.tile_rows && k > 2048) {
      // A narrow tile reads one panel at a time and is bound by memory. Short pieces of several
      // panels are prefetched faster than one long panel.
      constexpr Index depth = 512;
      // A step of twice this size is no faster, and costs an FFN up to 15%.
      return {most_rows, (128 << 10) / (depth * element_bytes(work.b.dtype)), depth};
    }
    // A step takes all of K if a panel of it fits in L2, so that the sums are finished in registers
    // and A is copied once. Otherwise blocks are wide, to share the copies of A.
    const Index deepest = machine.caches.l2_share() / (tile::panel_width * bytes_of<f32>);
    if (k > deepest) return {most_rows, 128, m <= 2 ? deepest : 512};

    // A block must be large enough to hide the cost of claiming it, and fill the widest register
    // tile. A block that relies on the hardware prefetcher also needs long streams.
    const Index packed_bytes = m <= 2 ? 256 << 10 : 64 << 10;
    const Index bytes = work.b.storage == Storage::columns ? 512 << 10 : packed_bytes;
    const Index columns = ceil_div(bytes, std::max<Index>(k, 1) * element_bytes(work.b.dtype));
    const Index granule = std::max(machine.tile_width, machine.streamed_width(m));
    return {most_rows, std::min<Index>(round_up(columns, granule), 256), deepest};
  }
};

/// For a B that is [N, K] in memory, and a moderate number of rows. The operands change places: A
/// is packed and stays in cache, and B streams past it from where it lies, never transposed. Any
/// other B streams past A as in FewRows.
struct ResidentA {
  static constexpr std::string_view name = "resident_a";

  static bool suits(const Workload& work, const Machine& machine) {
    return can_transpose(work) && work.shape.m <= most_rows(machine) &&
           work.shape.n > 2 * work.shape.m;
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    if (!can_transpose(work)) return FewRows::blocking(work, machine);
    const Index width =
        std::min(round_up(std::max<Index>(work.shape.m, 1), tile::panel_width), most_rows(machine));
    const Index depth = std::clamp<Index>(detail::panel_elements(machine) / width, 16, 4096);
    return {.block = {detail::most_block_rows, width, depth},
            .strip_rows = machine.row_granule(),
            .staging = Staging::one_buffer,
            .transposed = true};
  }

 private:
  static Index most_rows(const Machine& machine) { return machine.has_wide_tile() ? 128 : 256; }

  static bool can_transpose(const Workload& work) {
    return work.b.storage == Storage::columns && work.products == 1;
  }
};

/// The packed main loop. A panel of B stays in cache while every row of the block passes it, and
/// the next panel, which may be the next block's, is fetched meanwhile if there is room for it.
struct Preload {
  static constexpr std::string_view name = "preload";

  static bool suits(const Workload& work, const Machine& machine) {
    if (work.encoding) return false;
    // It overtakes FewRows between 7 and 20 rows, depending on whether B is in a cache.
    return !FewRows::suits(work, machine) ||
           (work.b.storage != Storage::panels && work.shape.m > 8);
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const GemmShape block = largest_block(work, machine);
    const bool deep = std::min(block.k, work.shape.k) > 512;
    // A wide tile's panel needs all the room in L2, and the tile passes over A too few times to
    // repay a copy.
    const bool narrow = !machine.has_wide_tile();
    const bool in_place =
        work.b.storage == Storage::panels && !detail::repays_widening(work, machine);
    return {.block = block,
            .strip_rows = round_up(deep && work.a.storage != Storage::columns ? 24 : 48,
                                   machine.matrix_unit_rows),
            .staging = in_place ? Staging::in_place : Staging::one_buffer,
            .prefetch = narrow && detail::outgrows_l2(work, machine),
            .prefetch_epilogue = !narrow && detail::outgrows_l2(work, machine),
            .copy_a = narrow && block.n >= 256 && work.shape.n >= 512 && work.shape.k >= 1024};
  }

 private:
  /// A is read once for each panel's width, and the sums read and written once for its depth.
  static GemmShape largest_block(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    const Index elements = detail::panel_elements(machine);
    // With few rows, packing is much of the work. It is fastest when it reads a whole memory page
    // from each row of B.
    if (work.b.storage == Storage::rows && m < 256 && n >= 1024) {
      return {detail::most_block_rows, 1024, std::max<Index>(std::min(4 * m, elements / 1024), 64)};
    }
    // A bf16 panel can be one tile wide and very deep. Then few sums are kept beside it in L2.
    if (work.b.storage == Storage::panels && machine.operand == DType::bf16 &&
        machine.has_wide_tile() && !machine.has_matrix_unit() && k >= 512) {
      return {detail::most_block_rows, machine.tile_width, elements / machine.tile_width};
    }
    const Index depth = elements >= (256 << 10) || machine.has_wide_tile() ? 1024 : 512;
    // A shallow product is bound by its output, which is written fastest in long runs. Two products
    // do not widen the block, because they keep all of its sums.
    const Index columns = elements / std::clamp<Index>(k, work.products == 1 ? 64 : depth, depth);
    const Index width = round_up(std::max<Index>(std::min(columns, n), 1), machine.tile_width);
    const Index deepest = std::clamp<Index>(elements / width, depth, 1024);
    // A panel that is a little too deep costs less than a second pass over the sums.
    return {detail::most_block_rows, width,
            k <= deepest + deepest / 16 ? std::max(k, deepest) : deepest};
  }
};

/// The policy for quantised or integer weights. They are decoded again for each strip, so strips
/// are tall, and as deep as fits in L2. Any other B is handled as in FewRows.
struct Decode {
  static constexpr std::string_view name = "decode";

  static bool suits(const Workload& work, const Machine& /*machine*/) {
    return work.encoding.has_value();
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    if (!work.encoding) return FewRows::blocking(work, machine);
    const auto [m, n, k] = work.shape;
    const Index strip_rows = work.rounds_weights()     ? 512
                             : work.multiplies_bytes() ? tile::detail::most_byte_rows
                                                       : 132;
    const Index activation_bytes = work.converts_a() ? 2 : 4;
    const Index room = machine.caches.l2_share() / 2;
    const Index depth = std::max<Index>(
        round_down(room / (std::clamp<Index>(m, 1, strip_rows) * activation_bytes), 512), 512);

    const bool streamed = streams(work, machine);
    const bool one_pass = depth >= k && m <= strip_rows && !work.rounds_weights();
    const Index width = one_pass ? width_of_one_pass(m, std::max<Index>(k, 1), streamed) : 256;
    return {.block = {work.rounds_weights() ? strip_rows : 8 * strip_rows, width, depth},
            .strip_rows = strip_rows,
            .staging = Staging::in_place,
            .prefetch = m > 2 && detail::outgrows_l2(work, machine),
            .finishes_whole = streamed};
  }

 private:
  /// Whether the weights are decoded in registers. Activations that the caller quantised may have
  /// long runs with one scale, which make staging worthwhile.
  static bool streams(const Workload& work, const Machine& machine) {
    const bool bytes = work.multiplies_bytes();
    if (work.encoding->most_streamed_rows == nullptr || work.rounds_weights()) return false;
    if (work.batch_invariant && !bytes && work.encoding->integer_levels) return false;
    return work.shape.m <= (bytes && !work.encoding->a_is_floats
                                ? tile::detail::most_single_rows
                                : work.encoding->most_streamed_rows(machine.isa, bytes));
  }

  /// A block need only be wide enough to hide the cost of claiming it. A streamed block also needs
  /// enough panels for all the streams, and long streams while it is bound by memory.
  static Index width_of_one_pass(Index rows, Index depth, bool streamed) {
    constexpr Index memory_bound_rows = 5;
    constexpr Index widest = 8192;
    const Index weights = !streamed ? 128 << 10 : rows <= memory_bound_rows ? 4 << 20 : 1 << 20;
    return std::min(round_up(ceil_div(weights, depth), streamed ? 128 : 64), widest);
  }
};

/// As Preload, but the next panel is also packed meanwhile, into a second buffer.
struct Pingpong {
  static constexpr std::string_view name = "pingpong";

  static Blocking blocking(const Workload& work, const Machine& machine) {
    Blocking blocking = Preload::blocking(work, machine);
    if (blocking.staging == Staging::one_buffer) blocking.staging = Staging::two_buffers;
    return blocking;
  }
};

/// As Pingpong, but the panels are in a ring that all workers share, with Stages for each of them.
/// A panel is packed once, by whichever workers come to it first, and there is no barrier. Stages
/// beyond two keep it available for a worker that lags.
///
/// On a chip, Stages are L1's. The other numbers are for chips alone: the stages of L0A, L0B and
/// L0C, and by how many steps the loads run ahead.
template <Index Stages = 2, Index L0A = 2, Index L0B = 2, Index L0C = 1, Index Ahead = Stages - 1>
struct PreloadAsync {
  static_assert(Stages >= 2,
                "PreloadAsync needs two stages: each worker holds one panel while it asks for the "
                "next, and with fewer they would deadlock.");

  static constexpr std::string_view name = "preload_async";

  static Blocking blocking(const Workload& work, const Machine& machine) {
    Blocking blocking = Preload::blocking(work, machine);
    if (blocking.staging == Staging::one_buffer) blocking.staging = Staging::shared_ring;
    blocking.stages = Stages;
    return blocking;
  }
};

}  // namespace tilewright::pipeline
