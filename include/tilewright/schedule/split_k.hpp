#pragma once

#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule {

/// Every block is cut along K into the same pieces, for different workers.
///
/// With Parts 0, their number is that which fills the workers best, and there are at most 8 slots
/// to a worker. If K is deep, its last quarter is then cut finer: each worker begins with the same
/// operands in every call, which its cache may still hold, and a fast one ends by helping a slow
/// one.
template <class Order = AnySwizzle, Index Parts = 0>
struct SplitK {
  static_assert(Parts >= 0, "SplitK's number of parts must be positive, or 0 to let it choose.");

  static constexpr std::string_view name = "split_k";
  static constexpr auto swizzle = Order::value;
  static constexpr bool splits_k = true;
  static constexpr bool fixed_cuts = Parts > 0;

  static constexpr Outline outline(const Grid& grid) {
    const Index shares = grid.blocks() * Cut(grid).pieces();
    return {shares, shares > grid.blocks() ? shares : 0};
  }

  static constexpr std::optional<WorkItem> item(const Grid& grid, Index share, Index position) {
    if (position > 0) return std::nullopt;
    const Cut cut(grid);
    const Index block = share % grid.blocks();
    const Index piece = share / grid.blocks();
    return grid.block(block).split(cut.steps(piece), {block * cut.pieces(), cut.pieces()}, piece);
  }

 private:
  static constexpr Index most_waves = 8;

  /// Divides a block's K steps into coarse pieces, followed by any fine ones.
  class Cut {
   public:
    constexpr explicit Cut(const Grid& grid)
        : steps_(grid.k_steps),
          coarse_(Parts > 0 ? std::min(Parts, grid.k_steps) : best_count(grid)) {
      // The fine pieces divide evenly among the workers only if the coarse ones fill whole waves.
      const bool has_room = coarse_ * grid.blocks() % grid.workers == 0 &&
                            4 * coarse_ * grid.blocks() <= most_waves * grid.workers;
      if (Parts == 0 && coarse_ > 1 && has_room)
        fine_ = coarse_ * std::min<Index>(steps_ / 4 / coarse_, 3);
    }

    constexpr Index pieces() const { return coarse_ + fine_; }

    constexpr Range steps(Index piece) const {
      const Index last = fine_ > 0 ? round_down(steps_ / 4, fine_) : 0;
      if (piece < coarse_) return even_part(steps_ - last, coarse_, piece);
      return {steps_ - last + (piece - coarse_) * (last / fine_), last / fine_};
    }

   private:
    Index steps_;
    Index coarse_;
    Index fine_ = 0;
  };

  static constexpr Index best_count(const Grid& grid) {
    const auto steps_of_busiest = [&](Index count) {
      return ceil_div(grid.blocks() * count, grid.workers) * ceil_div(grid.k_steps, count);
    };
    Index best = 1;
    for (Index waves = 1; waves <= most_waves; ++waves) {
      const Index count = std::clamp<Index>(waves * grid.workers / grid.blocks(), 1, grid.k_steps);
      // More pieces must gain 3% to repay adding up their sums.
      if (33 * steps_of_busiest(count) < 32 * steps_of_busiest(best)) best = count;
    }
    return best;
  }
};

}  // namespace tilewright::schedule
