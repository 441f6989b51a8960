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

/// Deals the next tile of B out over a sweep, so that it is fetched in step with the arithmetic.
class Progress {
 public:
  /// For a sweep over this many sums.
  explicit Progress(Index sums) : total_(sums) {}

  /// The part of `next` that falls to `strip`. It begins at a panel and a group, and keeps the
  /// tile's contiguous runs whole. Once the strips have covered the sweep, the parts cover `next`.
  template <class Tile>
  Piece advance(const Piece& strip, const Tile& next) {
    done_ += strip.rows.size * strip.columns.size;
    if constexpr (requires { next.row_mode().stride; }) {
      if (next.row_stride() == 1)
        return {{0, next.rows()}, deal(next.columns(), tile::panel_width)};
    }
    return {deal(next.rows(), 4), {0, next.columns()}};
  }

 private:
  Range deal(Index extent, Index granule) {
    const double share = static_cast<double>(done_) / static_cast<double>(total_);
    const Index due = round_down(static_cast<Index>(share * static_cast<double>(extent)), granule);
    const Index begin = std::exchange(dealt_, done_ == total_ ? extent : due);
    return {begin, dealt_ - begin};
  }

  Index total_;
  Index done_ = 0;
  Index dealt_ = 0;
};

}  // namespace tilewright::block::detail
