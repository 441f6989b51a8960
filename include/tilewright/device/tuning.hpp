#pragma once

#include <atomic>
#include <bit>
#include <string>
#include <vector>

#include "tilewright/block/workload.hpp"
#include "tilewright/device/choice.hpp"

namespace tilewright {
namespace detail {

/// The largest size in the bin of `size`. Sizes up to 16 have their own, and each doubling after
/// that has four.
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

  friend bool operator==(const ProductKind&, const ProductKind&) = default;
};

/// Choices that were measured on this CPU, for the planner to use in place of its own.
/// `ops::load_tuning` reads them from a file.
class Tuning {
 public:
  /// It applies to every M in the bin of its own, and on later targets that have the same atom.
  struct Row {
    Isa isa;
    int threads;
    ProductKind kind;
    Choice choice;       ///< Its names must outlive the Tuning, as a plan's do.
    std::string source;  ///< Such as a file and a line, for errors and explanations.
  };

  explicit Tuning(std::vector<Row> rows) : rows_(std::move(rows)) {}

  Index size() const { return std::ssize(rows_); }

  /// Never 0, and the same only for copies.
  Index id() const { return id_; }

  /// The last row that applies, or null.
  const Row* find(const block::Workload& work, const block::Machine& machine) const {
    if (work.encoding || work.fast_math || work.batches != 1 || work.products != 1 ||
        work.a.storage != block::Storage::rows) {
      return nullptr;
    }
    const auto binned = [](ProductKind kind) {
      kind.shape.m = detail::bin_of(kind.shape.m);
      return kind;
    };
    const ProductKind kind = binned({work.shape, work.a.dtype, work.b.dtype, work.b.storage});
    const auto last = std::find_if(rows_.rbegin(), rows_.rend(), [&](const Row& row) {
      return row.isa >= machine.atom_isa && row.isa <= machine.isa &&
             row.threads == machine.threads && binned(row.kind) == kind;
    });
    return last != rows_.rend() ? &*last : nullptr;
  }

 private:
  static inline std::atomic<Index> made{0};

  std::vector<Row> rows_;
  Index id_ = ++made;
};

}  // namespace tilewright
