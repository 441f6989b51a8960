#pragma once

#include "tilewright/tile/row.hpp"

namespace tilewright::tile::detail {

/// The rotary embedding of one position, for all of a token's heads.
template <class Target>
class Rotation {
 public:
  static constexpr Index most_size = 2048;

  /// `angles` holds all the pairs' cosines, and then their sines. A pair is two adjacent elements
  /// if `interleaved` is set, and otherwise one element from each half.
  Rotation(const InputRow& angles, bool interleaved)
      : size_(angles.size()), interleaved_(interleaved) {
    angles.read<Target>({0, size_}, partners_);
    for_each_pair([&](Index pair, Index first, Index second) {
      cosines_[first] = cosines_[second] = partners_[pair];
      sines_[second] = partners_[size_ / 2 + pair];
      sines_[first] = -sines_[second];
    });
  }

  void apply(f32* values) {
    if (interleaved_) {
      for_each_pair([&](Index /*pair*/, Index first, Index second) {
        partners_[first] = values[second];
        partners_[second] = values[first];
      });
    } else {
      std::rotate_copy(values, values + size_ / 2, values + size_, partners_);
    }
    const auto row = [size = size_](f32* data) { return row_major(data, 1, size); };
    generate<Target>(row(values), [this, row, values](const auto& lanes) TILEWRIGHT_INLINE {
      return multiply_add(lanes.read(row(values)), lanes.read(row(cosines_)),
                          lanes.read(row(partners_)) * lanes.read(row(sines_)));
    });
  }

 private:
  template <class Function>
  void for_each_pair(const Function& function) const {
    for (Index pair = 0; pair < size_ / 2; ++pair)
      interleaved_ ? function(pair, 2 * pair, 2 * pair + 1)
                   : function(pair, pair, size_ / 2 + pair);
  }

  Index size_;
  bool interleaved_;
  alignas(cache_line_bytes) f32 cosines_[most_size];
  f32 sines_[most_size];
  f32 partners_[most_size];
};

}  // namespace tilewright::tile::detail
