#pragma once

#include "tilewright/tile/multiply.hpp"

// The multiply of a few rows by packed weights that come from memory, for CPUs that read two long
// streams faster than several short ones.

namespace tilewright::tile::detail {

/// Prefetches two streams, each of which runs through the same rows of successive panels.
class TwoStreams {
 public:
  /// The bytes of each stream from one pause to the next.
  static constexpr Index pace = 2 * cache_line_bytes;

  /// All are in bytes. The streams read `length` of each panel, which must not be 0.
  TwoStreams(const void* first, Index length, Index panel_stride, Index apart)
      : panel_(static_cast<const std::byte*>(first)),
        length_(length),
        panel_stride_(panel_stride),
        apart_(apart),
        passed_(distance / length * panel_stride),
        offset_(distance % length) {}

  TILEWRIGHT_INLINE void pause() {
    TILEWRIGHT_UNROLL
    for (const Index line : {Index{0}, cache_line_bytes, apart_, apart_ + cache_line_bytes})
      prefetch_beyond<CacheLevel::l2>(panel_, passed_ + offset_ + line);
    offset_ += pace;
    if (offset_ >= length_) [[unlikely]] {
      offset_ = 0;
      passed_ += panel_stride_;
    }
  }

 private:
  static constexpr Index distance = 4096;

  const std::byte* panel_;
  Index length_;
  Index panel_stride_;
  Index apart_;
  Index passed_;
  Index offset_;
};

/// Multiplies the first columns of b as `multiply` does, in one pass of a tile that has a panel
/// from each half of them. Returns how many columns that was: none, if such a tile does not suit.
template <arch::Atom Atom, class T, Index Group>
Index multiply_in_two_streams(const RowMajor<const typename Atom::Operand>& a,
                              const Panels<const T, Group>& b, const RowMajor<f32>& sums,
                              Update update) {
  constexpr Index tallest = arch::most_two_stream_rows;
  constexpr Index turn = TwoStreams::pace / (panel_width * bytes_of<T>);
  const Index half = round_down(b.columns() / 2, panel_width);
  if (a.rows() == 0 || a.rows() > tallest || half == 0 || b.rows() < turn) return 0;
  const Index stride = b.column_mode().outer.stride;
  const Index apart = half / panel_width * stride;
  const Index length = round_down(b.rows(), turn) * panel_width * bytes_of<T>;
  with_constant<tallest>(a.rows(), [&]<Index Rows>(Int<Rows>) {
    Atom::Target::enter([=]() TILEWRIGHT_INLINE {
      TwoStreams ahead(b.data(), length, stride * bytes_of<T>, apart * bytes_of<T>);
      for (Index column = 0; column < half; column += panel_width) {
        const RowMajor<f32> out = sums.slice_columns({column, half + panel_width});
        RegisterTile<Atom, Rows, 2, false> tile;
        tile.start(out, update == Update::resume, half);
        tile.template multiply<turn>(a,
                                     panels<Group>(b.address(0, column), b.rows(), 2 * panel_width,
                                                   panel_width * Group, apart),
                                     turn, ahead);
        tile.write(out, update, half);
      }
    });
  });
  return 2 * half;
}

}  // namespace tilewright::tile::detail
