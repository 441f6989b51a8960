#pragma once

#include <cmath>
#include <utility>

#include "tilewright/tile/lanes.hpp"

// Selecting the largest values of a row, with their labels.

namespace tilewright::tile {

/// Keeps the best entries seen in one row, in a heap whose root is the worst of them. NaN ranks
/// above every number, and ties go to the lower label.
class Largest {
 public:
  Largest(f32* values, f32* labels, Index size) : values_(values), labels_(labels), size_(size) {}

  /// Adds a row of `candidates`. `label(column)` is called only for those that may be kept.
  template <class Target, class Label>
  void offer(const RowMajor<const f32>& candidates, const Label& label) const {
    constexpr Index run = 64;
    for (Index first = 0; first < candidates.columns() && size_ > 0; first += run) {
      const Range own = Range{0, candidates.columns()}.part(first, run);
      if (own.size == run && all_below<Target, run>(candidates.address(0, first), values_[0]))
        continue;
      for (Index column = own.begin; column < own.end(); ++column) {
        if (candidates(0, column) < values_[0]) continue;
        const Entry entry{candidates(0, column), label(column)};
        if (outranks(entry, at(0))) sink(entry, size_);
      }
    }
  }

  /// Sorts the entries, best first. They no longer form a heap afterwards.
  void sort() const {
    for (Index last = size_ - 1; last > 0; --last) {
      const Entry displaced = at(last);
      set(last, at(0));
      sink(displaced, last);
    }
  }

 private:
  struct Entry {
    f32 value;
    f32 label;
  };

  static bool outranks(Entry x, Entry y) {
    if (std::isnan(x.value) != std::isnan(y.value)) return std::isnan(x.value);
    return x.value > y.value || (!(x.value < y.value) && x.label < y.label);
  }

  template <class Target, Index Count>
  static bool all_below(const f32* values, f32 bound) {
    using V = typename Target::Vector;
    f32 below = 0;
    Target::enter([&]() TILEWRIGHT_INLINE {
      V counts = V::splat(0);
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < Count; i += V::lanes) counts = counts + (V::load(values + i) < bound);
      below = sum_lanes(counts);
    });
    return below == Count;
  }

  Entry at(Index position) const { return {values_[position], labels_[position]}; }

  void set(Index position, Entry entry) const {
    values_[position] = entry.value;
    labels_[position] = entry.label;
  }

  /// Replaces the root of the heap of `count` entries by `entry`, and sifts it down.
  void sink(Entry entry, Index count) const {
    Index position = 0;
    for (Index child = 1; child < count; child = 2 * position + 1) {
      if (child + 1 < count && outranks(at(child), at(child + 1))) ++child;
      if (!outranks(entry, at(child))) break;
      set(std::exchange(position, child), at(child));
    }
    set(position, entry);
  }

  f32* values_;
  f32* labels_;
  Index size_;
};

}  // namespace tilewright::tile
