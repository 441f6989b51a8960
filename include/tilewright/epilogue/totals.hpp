#pragma once

#include <atomic>
#include <cmath>

#include "tilewright/epilogue/functions.hpp"
#include "tilewright/tile/reduce.hpp"

// Where an epilogue's reductions accumulate. Tiles finish in any order and on any worker, so their
// partial results are combined in ways that no order can change.

namespace tilewright::epilogue::detail {

/// A sum of floats that is never rounded. Each float is an integer times 2^-149, and limb number i
/// adds up the i-th 32 bits of those integers. A limb cannot overflow with fewer than 2^31 terms.
class ExactSum {
 public:
  /// Any number of threads may add at once.
  void add(f32 term) {
    const auto bits = std::bit_cast<std::uint32_t>(term);
    const std::uint32_t exponent = bits >> 23 & 255;
    if (exponent == 255) {
      const Index kind = std::isnan(term) ? 3 : term > 0 ? 1 : 2;
      std::atomic_ref(infinities_).fetch_or(kind, std::memory_order_relaxed);
      return;
    }
    const std::uint32_t shift = std::max(exponent, 1U) - 1;
    const Index shifted = Index{(bits & 0x7fffff) | (exponent > 0 ? 0x800000U : 0U)} << shift % 32;
    const Index sign = bits >> 31 != 0 ? -1 : 1;
    std::atomic_ref(limbs_[shift / 32])
        .fetch_add(sign * (shifted & 0xffffffff), std::memory_order_relaxed);
    std::atomic_ref(limbs_[shift / 32 + 1])
        .fetch_add(sign * (shifted >> 32), std::memory_order_relaxed);
  }

  f32 value() const {
    constexpr f32 infinity = std::numeric_limits<f32>::infinity();
    if (infinities_ != 0)
      return (infinities_ & 1 ? infinity : 0) - (infinities_ & 2 ? infinity : 0);
    // From the top down, so that limbs which cancel do so before anything is rounded.
    double sum = 0;
    for (std::size_t i = limbs_.size(); i-- > 0;)
      sum = sum * 0x1p32 + static_cast<double>(limbs_[i]);
    return static_cast<f32>(sum * 0x1p-149);
  }

 private:
  std::array<Index, 9> limbs_{};
  Index infinities_ = 0;  ///< Bit 0 stands for +∞, and bit 1 for -∞. A NaN sets both.
};

/// One reduction's totals during one call: one for each element of its array.
class Totals {
 public:
  Totals() = default;

  static Index bytes(const Operand& operand) {
    const Index count =
        operand.array.layout().batch_count() * operand.array.rows() * operand.array.columns();
    return round_up(count * pitch(*operand.reduction), cache_line_bytes);
  }

  /// With `by_element`, no part of a sum is rounded, so it does not depend on the tiles either.
  Totals(const Operand& operand, bool by_element, std::byte* memory)
      : operand_(&operand),
        reduction_(*operand.reduction),
        by_element_(by_element && reduction_ == Reduction::sum),
        layout_(tilewright::detail::contiguous_layout(
            operand.array.layout().rank(),
            [&](int axis) { return operand.array.layout().extent(axis); })),
        memory_(memory) {
    const Index count = layout_.batch_count() * layout_.extent(1) * layout_.extent(0);
    if (reduction_ == Reduction::sum) {
      std::uninitialized_value_construct_n(sums(), count);
    } else {
      std::uninitialized_fill_n(extremes(), count, identity());
    }
  }

  /// The widest piece of a tile to give `add`. Each total that a piece touches costs an atomic
  /// addition, so a reduction down the columns wants tall pieces, and one along the rows wide ones.
  Index best_width() const { return layout_.stride(0) == 0 ? 2048 : 48; }

  /// Accumulates the values of a finished tile.
  template <class Target>
  [[gnu::noinline]] void add(const RowMajor<const f32>& values, const Place& place) const {
    constexpr Index most = 256;
    const auto totals = layout_.matrix();
    const Index first =
        layout_.batch_offset(place.batch) + totals(place.rows.begin, place.columns.begin);
    const bool along_rows = layout_.stride(0) == 0;
    if (by_element_ || (!along_rows && layout_.stride(1) != 0)) return count(values, first);

    alignas(cache_line_bytes) f32 partial[most];
    const Range all{0, along_rows ? values.rows() : values.columns()};
    for (Index done = 0; done < all.size; done += most) {
      const Range part = all.part(done, most);
      const RowMajor<f32> out =
          along_rows ? row_major(partial, part.size, 1) : row_major(partial, 1, part.size);
      const RowMajor<const f32> in =
          along_rows ? values.slice_rows(part) : values.slice_columns(part);
      const auto value = [in](const auto& lanes) TILEWRIGHT_INLINE { return lanes.read(in); };
      const auto combine = [reduction = reduction_]<class V>(const V& x, const V& y)
                               TILEWRIGHT_INLINE -> V {
        return reduction == Reduction::sum   ? x + y
               : reduction == Reduction::max ? maximum(x, y)
                                             : minimum(x, y);
      };
      if (along_rows) {
        tile::reduce_rows<Target>(out, in.columns(), value, combine, identity());
      } else {
        tile::scan_columns<Target>(out, in.rows(), value, combine, identity());
      }
      count(out, first + (along_rows ? totals(done, 0) : totals(0, done)));
    }
  }

  /// Writes the totals to the array. Call it after all the workers are done.
  void write() const {
    const AnyArray& array = operand_->array;
    const AnyOutput out(const_cast<void*>(array.data()), array.dtype(), array.layout());
    for (Index batch = 0, number = 0; batch < layout_.batch_count(); ++batch) {
      out.visit({layout_.batch_index(batch), {0, out.rows()}, {0, out.columns()}},
                [&](const auto& matrix) {
                  for (Index row = 0; row < out.rows(); ++row) {
                    for (Index column = 0; column < out.columns(); ++column, ++number) {
                      write_element(matrix.address(row, column), reduction_ == Reduction::sum
                                                                     ? sums()[number].value()
                                                                     : extremes()[number]);
                    }
                  }
                });
    }
  }

 private:
  static Index pitch(Reduction reduction) {
    return reduction == Reduction::sum ? bytes_of<ExactSum> : bytes_of<f32>;
  }

  ExactSum* sums() const { return reinterpret_cast<ExactSum*>(memory_); }
  f32* extremes() const { return reinterpret_cast<f32*>(memory_); }

  f32 identity() const {
    constexpr f32 infinity = std::numeric_limits<f32>::infinity();
    return reduction_ == Reduction::sum ? 0 : reduction_ == Reduction::max ? -infinity : infinity;
  }

  /// Adds each value to its total. `first` is the index of the first value's total.
  void count(const RowMajor<const f32>& values, Index first) const {
    for (Index row = 0; row < values.rows(); ++row) {
      for (Index column = 0; column < values.columns(); ++column) {
        const Index number = first + layout_.matrix()(row, column);
        reduction_ == Reduction::sum ? sums()[number].add(values(row, column))
                                     : keep_extreme(extremes()[number], values(row, column));
      }
    }
  }

  /// Updates a maximum or minimum atomically. NaN wins over every number. Adding 0 turns -0 into 0,
  /// because otherwise the order of arrival would decide between them.
  void keep_extreme(f32& total, f32 value) const {
    const std::atomic_ref shared(total);
    value = std::isnan(value) ? std::numeric_limits<f32>::quiet_NaN() : value + 0;
    f32 seen = shared.load(std::memory_order_relaxed);
    while (!std::isnan(seen) && !(reduction_ == Reduction::max ? value <= seen : value >= seen) &&
           !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
    }
  }

  const Operand* operand_ = nullptr;
  Reduction reduction_ = Reduction::sum;
  bool by_element_ = false;
  ArrayLayout layout_;  ///< The totals' layout, which broadcasts as the array does.
  std::byte* memory_ = nullptr;
};

}  // namespace tilewright::epilogue::detail
