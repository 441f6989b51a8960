#pragma once

#include <atomic>
#include <bit>
#include <string>
#include <vector>

#include "tilewright/block/workload.hpp"
#include "tilewright/device/choice.hpp"
#include "tilewright/tile/format.hpp"

namespace tilewright {
namespace detail {

/// Returns the largest size in the bin of `size`. Each size up to 16 has its own bin, and each
/// doubling after that has four bins.
constexpr Index bin_of(Index size) {
  if (size <= 16) return size;
  return round_up(size,
                  static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(size - 1)) / 4));
}

}  // namespace detail

/// A product that can be tuned: one pair of matrices, with A stored by rows.
struct ProductKind {
  GemmShape shape;
  DType a = DType::f32;
  DType b = DType::f32;
  block::Storage b_storage = block::Storage::rows;

  /// The format of a packed B that is quantised, such as "q4_k"; `b` is then ignored. The
  /// activations are int8 if the format can multiply those, and otherwise floats.
  std::string format{};

  friend bool operator==(const ProductKind&, const ProductKind&) = default;
};

/// Identifies a launch of a tile program, in traces and in tuning files. Its strings are borrowed,
/// and must be of letters, digits and underscores.
struct ProgramKind {
  std::string_view name = "tile_program";
  GemmShape shape{};
  Index batches = 0;

  /// The types or formats of its operands, if its best choice depends on them.
  std::string_view a{};
  std::string_view b{};

  Status check() const {
    for (const std::string_view word : {name, a, b}) {
      if (!name.empty() &&
          std::ranges::all_of(word, [](u8 c) { return std::isalnum(c) != 0 || c == '_'; }))
        continue;
      return invalid_value("a launch's name is '", word,
                           "'; it must be of letters, digits and underscores");
    }
    return {};
  }

  /// Whether one tuned choice serves both. Their sizes only need to be in the same bins.
  bool is_like(const ProgramKind& other) const {
    using detail::bin_of;
    return name == other.name && a == other.a && b == other.b &&
           bin_of(shape.k) == bin_of(other.shape.k) && bin_of(shape.m) == bin_of(other.shape.m) &&
           bin_of(shape.n) == bin_of(other.shape.n) && bin_of(batches) == bin_of(other.batches);
  }
};

/// A ProgramKind that owns its strings.
struct StoredProgramKind {
  std::string name;
  GemmShape shape;
  Index batches;
  std::string a;
  std::string b;

  static StoredProgramKind of(const ProgramKind& kind) {
    return {std::string(kind.name), kind.shape, kind.batches, std::string(kind.a),
            std::string(kind.b)};
  }
  ProgramKind view() const { return {name, shape, batches, a, b}; }

  friend bool operator==(const StoredProgramKind&, const StoredProgramKind&) = default;
};

/// Choices that were measured on this CPU, for the planner to use in place of its own.
/// `ops::load_tuning` reads them from a file.
class Tuning {
 public:
  /// One measured choice. It applies to every M in the same bin, and for floats, also on later
  /// targets that use the same atom.
  struct Row {
    Isa isa;
    int threads;
    ProductKind kind;
    Choice choice;       ///< Its names must outlive the Tuning, as a plan's do.
    std::string source;  ///< Where it came from, such as a file and a line, for messages.

    // A row applies only in the modes in which it was measured.
    bool batch_invariant = false;
    bool fast_math = false;  ///< True only if fast maths changes the product.

    /// If the row is for a tile program, this takes the place of `kind`. Its choice has only a
    /// schedule, workers and a block, whose sizes are 0 where they are left open.
    std::optional<StoredProgramKind> program{};
  };

  explicit Tuning(std::vector<Row> rows) : rows_(std::move(rows)) {}

  Index size() const { return std::ssize(rows_); }

  /// Returns a non-zero number that only copies of this Tuning share.
  Index id() const { return id_; }

  /// The last row that applies, or null.
  const Row* find(const block::Workload& work, const block::Machine& machine) const {
    const std::optional<block::Encoding>& encoding = work.encoding;
    if (work.batches != 1 || work.products != 1 || work.a.storage != block::Storage::rows ||
        (encoding &&
         (!encoding->a_is_floats || encoding->multiplies_bytes != encoding->integer_levels))) {
      return nullptr;
    }
    // Quantised weights have a padded K, and convert an A of any type.
    const auto is_same_product = [&](const ProductKind& kind) {
      const auto [m, n, k] = kind.shape;
      if (detail::bin_of(m) != detail::bin_of(work.shape.m) || n != work.shape.n) return false;
      if (encoding)
        return kind.format == encoding->format && round_up(k, formats::unit_depth) == work.shape.k;
      return kind.format.empty() && k == work.shape.k && kind.a == work.a.dtype &&
             kind.b == work.b.dtype && kind.b_storage == work.b.storage;
    };
    const auto last = std::find_if(rows_.rbegin(), rows_.rend(), [&](const Row& row) {
      return !row.program && row.isa >= machine.atom_isa && row.isa <= machine.isa &&
             (!encoding || row.isa == machine.isa) && row.threads == machine.threads &&
             row.batch_invariant == work.batch_invariant && row.fast_math == work.fast_math &&
             is_same_product(row.kind);
    });
    return last != rows_.rend() ? &*last : nullptr;
  }

  /// The last row that applies to a tile program, or null.
  const Row* find(const ProgramKind& kind, Isa isa, int threads, bool batch_invariant,
                  bool fast_math) const {
    const auto last = std::find_if(rows_.rbegin(), rows_.rend(), [&](const Row& row) {
      return row.program && row.isa == isa && row.threads == threads &&
             row.batch_invariant == batch_invariant && row.fast_math == fast_math &&
             row.program->view().is_like(kind);
    });
    return last != rows_.rend() ? &*last : nullptr;
  }

 private:
  static inline std::atomic<Index> made{0};

  std::vector<Row> rows_;
  Index id_ = ++made;
};

}  // namespace tilewright
