#pragma once

#include <numeric>
#include <string_view>

#include "tilewright/arch/targets.hpp"
#include "tilewright/runtime/caches.hpp"
#include "tilewright/tile/multiply.hpp"

// What a pipeline policy decides from, and what it decides.

namespace tilewright::block {

/// Which of an operand's axes is contiguous, or that it is packed.
enum class Storage : std::uint8_t { rows, columns, scattered, panels };

struct OperandForm {
  DType dtype = DType::f32;
  Storage storage = Storage::rows;

  OperandForm transposed() const {
    return {dtype, storage == Storage::rows      ? Storage::columns
                   : storage == Storage::columns ? Storage::rows
                                                 : storage};
  }

  friend bool operator==(const OperandForm&, const OperandForm&) = default;
};

/// All that a plan depends on, of a GEMM's arguments.
struct Workload {
  GemmShape shape;
  Index batches = 1;
  int products = 1;
  OperandForm a;
  OperandForm b;
  bool output_holds_sums = false;

  /// Bᵀ × Aᵀ, whose sums are transposed on their way out. Requires one product, and B not packed.
  Workload transposed() const {
    return {shape.transposed(), batches, 1, b.transposed(), a.transposed(), false};
  }

  friend bool operator==(const Workload&, const Workload&) = default;
};

/// All that a plan depends on, of the machine.
struct Machine {
  DType operand = DType::f32;  ///< What the atom multiplies.
  Index multiply_adds = 1;     ///< In one of its steps.
  Index tile_rows = 1;
  Index tile_width = 1;
  Caches caches;
  int threads = 1;

  template <arch::Atom Atom>
  static Machine of(const Caches& caches, int threads) {
    return {dtype_of<typename Atom::Operand>,
            Atom::Target::Vector::lanes * Atom::depth,
            Atom::rows,
            tile::tile_width<Atom>,
            caches,
            threads};
  }
};

/// How a tile of B reaches the multiplies.
enum class Staging : std::uint8_t {
  in_place,
  one_buffer,   ///< Packed when its step begins.
  two_buffers,  ///< Packed piece by piece during the step before.
};

/// How the main loop is to run.
struct Blocking {
  std::string_view pipeline;  ///< A name that outlives every plan, such as a literal.

  /// An output block, and the depth of one K step. Unless it spans the whole axis, n is a multiple
  /// of the panel width and k is even.
  GemmShape block;

  /// A block is swept in strips of this many rows.
  Index strip_rows = 1;

  Staging staging = Staging::one_buffer;

  /// Whether the multiplies prefetch the next tile of B and the epilogue's arrays. A is left to the
  /// hardware, which follows long runs that are read at an even pace.
  bool prefetch = false;

  int workers = 1;

  /// Whether A is copied even if it could be read in place: its rows then share no cache sets.
  bool copy_a = false;

  /// Whether the loop computes `Workload::transposed()`, of which the rest then speaks.
  bool transposed = false;

  // The sums that go through the epilogue together: few enough that the B which streams past
  // meanwhile does not push them, or the epilogue's prefetched arrays, out of L2.

  /// Transposed, these rows are the output's columns, and must fill its vectors.
  Index finished_rows() const {
    return transposed ? std::lcm(strip_rows, tile::panel_width) : strip_rows;
  }

  Index finished_columns() const {
    constexpr Index elements_of_b = 64 << 10;
    return transposed ? block.n : std::min(block.n, round_up(ceil_div(elements_of_b, block.k), 64));
  }
};

namespace detail {

/// Why the main loop cannot follow `blocking`, if it cannot.
inline Status check_blocking(const Blocking& blocking, const Workload& given) {
  if (blocking.transposed && (given.products > 1 || given.b.storage == Storage::panels)) {
    return invalid_value("pipeline '", blocking.pipeline, "' swaps the operands; for that, b must ",
                         "be one matrix that is not packed");
  }
  const Workload work = blocking.transposed ? given.transposed() : given;
  const auto [m, n, k] = blocking.block;
  if (std::min({m, n, k}) < 1 || (n < work.shape.n && n % tile::panel_width != 0) ||
      (k < work.shape.k && k % 2 != 0)) {
    return invalid_value("the block is ", m, "x", n, "x", k, "; its sizes must be positive, its n ",
                         "a multiple of ", tile::panel_width, " and its k even");
  }
  if (blocking.strip_rows < 1 || blocking.workers < 1) {
    return invalid_value("pipeline '", blocking.pipeline, "' asks for ", blocking.strip_rows,
                         " rows to a strip and ", blocking.workers,
                         " workers; both must be positive");
  }
  if (blocking.staging == Staging::in_place && work.b.storage == Storage::scattered) {
    return invalid_value("b has no contiguous axis; pipeline '", blocking.pipeline,
                         "' must copy it, but reads it in place");
  }
  return {};
}

}  // namespace detail
}  // namespace tilewright::block
