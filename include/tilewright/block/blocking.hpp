#pragma once

#include <numeric>

#include "tilewright/block/workload.hpp"
#include "tilewright/tile/format.hpp"
#include "tilewright/tile/multiply_bf16.hpp"

// What a pipeline policy decides.

namespace tilewright::block {

/// How a tile of B reaches the multiplies.
enum class Staging : std::uint8_t {
  in_place,
  one_buffer,   ///< Packed when its step begins.
  two_buffers,  ///< Packed piece by piece during the step before.
  shared_ring,  ///< As `two_buffers`, but packed once for all workers, by whichever is ahead.
};

inline constexpr Index max_stages = 16;

/// How the main loop is to run.
struct Blocking {
  /// An output block, and the depth of one K step. A policy gives the largest that suits the
  /// caches, and the planner cuts it down to suit the workers.
  GemmShape block;

  /// A block is swept in strips of this many rows.
  Index strip_rows = 1;

  Staging staging = Staging::one_buffer;

  /// The panels that each worker adds to a shared ring.
  std::optional<Index> stages{};

  /// Whether the multiplies prefetch the next tile of B and the epilogue's arrays, if there is
  /// room. A is left to the hardware, which follows long runs that are read at an even pace.
  bool prefetch = false;

  /// Whether the epilogue's arrays are prefetched even without `prefetch`.
  bool prefetch_epilogue = false;

  /// Whether A is copied even if it could be read in place: its rows then share no cache sets.
  bool copy_a = false;

  /// Whether sums stay in scratch memory even if the output could hold them. In the output, rows
  /// may share cache sets, and another worker's prefetcher steals their lines between K steps.
  bool private_sums = false;

  /// Whether the loop computes `Workload::transposed()`. The fields above then refer to that.
  bool transposed = false;

  /// Whether each product is left to one worker, as too small to divide.
  bool undivided = false;

  /// Whether workers begin their blocks at different K steps, and wrap around.
  bool shuffle_k = false;

  /// Whether the caller's operand is copied whole before the loop, with strides that do not alias.
  bool repack_a = false;
  bool repack_b = false;

  /// Whether the epilogue gets a block's full width at once, because the multiply needs it whole.
  bool finishes_whole = false;

  /// Whether a few rows read packed floats in one pass, with a stream in each half of the block.
  bool two_streams = false;

  /// The block, in the caller's terms.
  GemmShape output_block() const { return transposed ? block.transposed() : block; }
};

namespace detail {

/// Returns the workload as the main loop sees it, after repacking and transposing.
inline Workload loop_workload(const Blocking& blocking, Workload work) {
  if (blocking.repack_a) work.a = work.a.repacked();
  if (blocking.repack_b) work.b = work.b.repacked();
  if (blocking.private_sums) work.output_holds_sums = false;
  return blocking.transposed ? work.transposed() : work;
}

/// Whether the multiply must widen a packed B. No other packed B may be staged.
inline bool widens_packed_b(const Workload& work, const Machine& machine) {
  return work.b.storage == Storage::panels && !work.encoding && work.b.dtype != DType::f32 &&
         machine.operand == DType::f32;
}

/// The number of buffers for panels of B that each worker needs.
inline Index panel_count(const Blocking& blocking) {
  if (blocking.staging == Staging::shared_ring) return blocking.stages.value_or(0);
  return blocking.staging == Staging::in_place     ? 0
         : blocking.staging == Staging::one_buffer ? 1
                                                   : 2;
}

// The sums that go through the epilogue together: few enough that the B which streams past
// meanwhile does not push them, or the epilogue's prefetched arrays, out of L2.

/// In a transposed product these rows are the output's columns, so they must fill whole vectors.
inline Index finished_rows(const Blocking& blocking) {
  return blocking.transposed ? std::lcm(blocking.strip_rows, tile::panel_width)
                             : blocking.strip_rows;
}

inline Index finished_columns(const Blocking& blocking) {
  constexpr Index elements_of_b = 64 << 10;
  const GemmShape block = blocking.block;
  return blocking.transposed || blocking.finishes_whole || block.m <= 2
             ? block.n
             : std::min(block.n, round_up(ceil_div(elements_of_b, block.k), 64));
}

inline Status check_stages(Index stages) {
  if (stages < 2) {
    return invalid_value("stages is ", stages, "; it must be at least 2, as each worker holds one ",
                         "panel while it asks for the next, and with fewer they would deadlock");
  }
  if (stages <= max_stages) return {};
  return invalid_value("stages is ", stages, "; it must be at most ", max_stages);
}

/// Checks that the main loop can follow the `blocking` that the policy `name` chose.
inline Status check_blocking(std::string_view name, const Blocking& blocking, const Workload& given,
                             const Machine& machine) {
  const bool packed = given.b.storage == Storage::panels;
  if (blocking.transposed && (given.products > 1 || packed)) {
    return invalid_value("pipeline '", name,
                         "' swaps the operands; for that, b must be one matrix ",
                         "that is not packed");
  }
  const auto [m, n, k] = blocking.output_block();
  const auto refuse_block = [&, m = m, n = n, k = k](std::string_view rule) {
    return invalid_value("the block is ", m, "x", n, "x", k, "; ", rule);
  };
  if (std::min({m, n, k}) < 1) return refuse_block("its sizes must be positive");
  if (packed && n < given.shape.n && n % tile::panel_width != 0) {
    return refuse_block("for packed weights or integers, its n must be a multiple of 16");
  }
  const bool in_pairs = machine.operand == DType::bf16 || (packed && given.b.dtype == DType::bf16);
  if (in_pairs && k < given.shape.k && k % 2 != 0) {
    return refuse_block("for bf16, which goes in pairs, its k must be even");
  }
  if (given.encoding && k < given.shape.k && k % formats::unit_depth != 0) {
    return refuse_block("for quantised or integer weights, its k must be a multiple of 32");
  }
  if (given.batch_invariant && machine.has_matrix_unit() && k < given.shape.k &&
      k % tile::detail::matrix_unit_depth != 0) {
    return refuse_block("in batch-invariant mode on a matrix unit, its k must be a multiple of 32");
  }
  if (given.encoding && blocking.repack_a) {
    return invalid_value("b is quantised or of integers; pipeline '", name, "' must not repack a");
  }
  if (blocking.strip_rows < 1) {
    return invalid_value("pipeline '", name, "' asks for ", blocking.strip_rows,
                         " rows to a strip; it must be at least 1");
  }
  if (blocking.staging == Staging::in_place &&
      loop_workload(blocking, given).b.storage == Storage::scattered) {
    return invalid_value("b has no contiguous axis; pipeline '", name,
                         "' must copy it, but reads it in place");
  }
  const bool copies_b = blocking.staging != Staging::in_place && !widens_packed_b(given, machine);
  if (packed && (copies_b || blocking.repack_b)) {
    return invalid_value("b is packed already; pipeline '", name, "' must read it in place");
  }
  if (blocking.shuffle_k && given.batch_invariant) {
    return invalid_value("pipeline '", name, "' shuffles K, which batch-invariant mode forbids");
  }
  const bool staged = blocking.stages || blocking.staging == Staging::shared_ring;
  return staged ? check_stages(blocking.stages.value_or(0)) : Status();
}

}  // namespace detail
}  // namespace tilewright::block
