#pragma once

#include <optional>

#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/arch/targets.hpp"
#include "tilewright/runtime/caches.hpp"
#include "tilewright/tile/multiply.hpp"

// The descriptions of a product and of a machine, from which a plan is made.

namespace tilewright::block {

/// Which of an operand's axes is contiguous, or that it is packed.
enum class Storage : std::uint8_t { rows, columns, scattered, panels };

/// Whether lines that are this far apart fall in the same one or two sets of L1.
constexpr bool aliases_in_cache(Index stride_bytes) {
  return stride_bytes != 0 && stride_bytes % 2048 == 0;
}

/// An operand's type and memory layout.
struct OperandForm {
  DType dtype = DType::f32;
  Storage storage = Storage::rows;

  /// Whether its other axis has a stride that `aliases_in_cache`.
  bool aliased = false;

  /// The operand's own batch count, which may be smaller than the output's.
  Index matrices = 1;

  OperandForm transposed() const {
    OperandForm form = *this;
    if (storage == Storage::rows) form.storage = Storage::columns;
    if (storage == Storage::columns) form.storage = Storage::rows;
    return form;
  }

  OperandForm repacked() const {
    return {dtype, storage == Storage::scattered ? Storage::rows : storage, false, matrices};
  }

  friend bool operator==(const OperandForm&, const OperandForm&) = default;
};

/// Describes a quantised or integer B. The multiply decodes it, so a policy treats it as packed
/// bytes. Its K is padded to a multiple of 32.
struct Encoding {
  std::string_view format;
  double bytes_per_weight = 1;

  /// Whether A is multiplied as bytes, unless fast maths applies.
  bool multiplies_bytes = false;
  bool integer_sums = false;

  /// Whether A is given as floats.
  bool a_is_floats = false;

  /// Returns the most rows of A for which weights are decoded in registers. Null if they never are.
  Index (*most_streamed_rows)(Isa, bool bytes) = nullptr;

  /// Whether the format can multiply bytes at all.
  bool integer_levels = true;

  /// Whether A has one scale for each super-block, if the K steps are whole ones.
  bool superblocks = false;

  friend bool operator==(const Encoding&, const Encoding&) = default;
};

/// Everything about a GEMM's arguments that a plan depends on.
struct Workload {
  GemmShape shape;
  Index batches = 1;
  int products = 1;
  OperandForm a;
  OperandForm b;
  bool output_holds_sums = false;

  /// Whether each sum must be one chain of multiply-adds in K's order, whatever the blocks.
  bool batch_invariant = false;

  /// Whether the operands are rounded to bf16, for the target's bf16 atom.
  bool fast_math = false;

  std::optional<Encoding> encoding{};

  /// If A has a prologue, the type of the copy that it makes.
  std::optional<DType> prologue{};

  /// Whether B is a part of weights that outgrow L2, however small it is itself.
  bool b_exceeds_l2 = false;

  /// Whether a matrix unit would repay decoding quantised weights to bf16. In batch-invariant mode
  /// the answer must not depend on the number of rows.
  bool suits_rounding() const {
    return encoding && encoding->a_is_floats && (batch_invariant || shape.m >= 32) && shape.k > 0;
  }

  bool rounds_weights() const { return encoding && fast_math; }

  bool multiplies_bytes() const {
    return encoding && encoding->multiplies_bytes && !rounds_weights();
  }

  /// The operand type of the multiply, on a target that supports it.
  DType multiplied() const {
    if (multiplies_bytes()) return DType::i8;
    const bool both_bf16 = !encoding && a.dtype == DType::bf16 && b.dtype == DType::bf16;
    return fast_math || both_bf16 ? DType::bf16 : DType::f32;
  }

  /// Whether A is converted to bytes or bf16 in advance, once for all blocks. Blocks of packed
  /// weights are narrow, so converting it for each would take up to a fifth of the time.
  bool converts_a() const {
    if (encoding) return multiplies_bytes() || rounds_weights();
    return fast_math && b.storage == Storage::panels && a.dtype != DType::bf16;
  }

  /// Bᵀ × Aᵀ, whose sums are transposed on their way out. Requires one product, and B not packed.
  Workload transposed() const {
    return {shape.transposed(), batches,  1, b.transposed(), a.transposed(), false,
            batch_invariant,    fast_math};
  }

  double operations() const {
    return 2 * size(shape.m, shape.n) * size(shape.k, batches) * products;
  }

  /// The size of both operands, each counted once.
  double bytes_read() const {
    return size(shape.m, shape.k) * size(a.matrices, element_bytes(a.dtype)) +
           size(shape.k, shape.n) * size(b.matrices, products) *
               (encoding ? encoding->bytes_per_weight : size(1, element_bytes(b.dtype)));
  }

  /// Adds the size of the result, which is assumed to have A's type.
  double bytes_moved() const {
    return bytes_read() + size(shape.m, shape.n) * size(batches, element_bytes(a.dtype));
  }

  friend bool operator==(const Workload&, const Workload&) = default;

 private:
  static double size(Index x, Index y) { return static_cast<double>(x) * static_cast<double>(y); }
};

/// Everything about the machine that a plan depends on.
struct Machine {
  DType operand = DType::f32;  ///< What the atom multiplies.
  Index multiply_adds = 1;     ///< The multiply-adds in one step of the atom.
  Index tile_rows = 1;
  Index tile_width = 1;
  Caches caches;
  int threads = 1;
  Index lanes = 1;
  Isa isa = Isa::portable;

  Isa atom_isa = Isa::portable;  ///< The first instruction set that has the same atom.
  Index matrix_unit_rows = 1;    ///< The rows that a matrix unit takes at once.

  const arch::CpuProfile* cpu = &arch::cpu_profile({}, lanes);

  bool has_matrix_unit() const { return matrix_unit_rows > 1; }

  /// Whether a register tile reads several panels at once, and so draws B several times as fast.
  bool has_wide_tile() const { return tile_width > tile::panel_width; }

  /// What a block's rows should be a multiple of.
  Index row_granule() const { return std::max(tile_rows, matrix_unit_rows); }

  /// The columns to take at once for one or two rows of floats. Memory delivers less to a register
  /// tile that reads fewer panels side by side.
  Index streamed_width(Index rows) const {
    if (rows <= 2 && has_wide_tile()) return 2 * tile_width;
    return tile::panel_width * (rows == 1 ? 4 : rows == 2 ? 2 : 1);
  }

  template <class Target, Element A, Element B>
  static Machine of(const Caches& caches, int threads) {
    using Atom = typename Target::template AtomFor<A, B>;
    Machine machine{dtype_of<typename Atom::Operand>,
                    Target::Vector::lanes * Atom::depth,
                    Atom::rows,
                    tile::tile_width<Atom>,
                    caches,
                    threads,
                    Target::Vector::lanes,
                    Target::isa,
                    Atom::Target::isa};
    machine.cpu = &arch::cpu_profile(arch::this_cpu(), machine.lanes);
    if constexpr (arch::HasMatrixUnit<Atom>) {
      machine.atom_isa = Atom::isa;
      machine.matrix_unit_rows = Atom::MatrixUnit::most_rows;
    }
    return machine;
  }
};

}  // namespace tilewright::block
