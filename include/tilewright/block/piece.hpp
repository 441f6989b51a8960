#pragma once

#include <utility>

#include "tilewright/tile/panels.hpp"

namespace tilewright::block::detail {

/// A part of a tile or a block, counted from its corner.
struct Piece {
  Range rows;
  Range columns;

  bool empty() const { return rows.size == 0 || columns.size == 0; }
  auto of(const auto& tile) const { return tile.slice(rows, columns); }
};

/// A tile of B is divided into this many equal parts. A portion is a Range of them.
inline constexpr Index whole_portion = 1 << 16;

/// Returns the piece of `tile` for a portion. It begins on a panel and group boundary, and keeps
/// contiguous runs whole. Portions that cover the whole give pieces that cover the tile.
template <class Tile>
Piece piece_of(const Tile& tile, Range portion) {
  const auto cut = [&](Index extent, Index granule) {
    const auto at = [&](Index part) {
      return part == whole_portion ? extent : round_down(extent * part / whole_portion, granule);
    };
    return Range{at(portion.begin), at(portion.end()) - at(portion.begin)};
  };
  if constexpr (requires { tile.row_mode().stride; }) {
    if (tile.row_stride() == 1) return {{0, tile.rows()}, cut(tile.columns(), tile::panel_width)};
  }
  return {cut(tile.rows(), 4), {0, tile.columns()}};
}

/// Spreads the fetching of the next tile of B over a sweep, in step with the arithmetic.
class Progress {
 public:
  /// `sums` is the number of elements that the sweep covers.
  explicit Progress(Index sums) : total_(sums) {}

  /// Returns the portion to fetch during `strip`.
  Range advance(const Piece& strip) {
    done_ += strip.rows.size * strip.columns.size;
    const double share = static_cast<double>(done_) / static_cast<double>(total_);
    const Index begin = std::exchange(dealt_, static_cast<Index>(share * whole_portion));
    return {begin, dealt_ - begin};
  }

 private:
  Index total_;
  Index done_ = 0;
  Index dealt_ = 0;
};

}  // namespace tilewright::block::detail
