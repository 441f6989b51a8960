#pragma once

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

/// What the multiplies prefetch as they go.
enum class Prefetch : std::uint8_t { nothing, next_b, everything };

/// How the main loop is to run.
struct Blocking {
  std::string_view pipeline;

  /// An output block, and the depth of one K step. Unless it spans the whole axis, n is a multiple
  /// of the panel width and k is even.
  GemmShape block;

  /// A block is swept in strips of this many rows, each finished while it is in L1.
  Index strip_rows = 1;

  /// Whether B is multiplied where it lies, and not from a packed copy.
  bool b_in_place = false;

  Prefetch prefetch = Prefetch::nothing;
  int workers = 1;
};

}  // namespace tilewright::block
