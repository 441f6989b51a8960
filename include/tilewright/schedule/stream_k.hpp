#pragma once

#include "tilewright/schedule/schedule.hpp"

// Hybrids with data-parallel. Full waves of blocks run whole, and only the tail, the last wave if
// it is ragged, is cut along K. It runs before the last full wave, so that whoever adds its pieces
// up does so while the others compute. Fewer than two slots to a worker are needed, whatever the
// shape.

namespace tilewright::schedule {
namespace detail {

/// Places the tail's shares among those of the whole blocks. Cut says how the tail is divided.
template <class Cut, class Order>
struct Hybrid {
  static constexpr auto swizzle = Order::value;
  static constexpr bool splits_k = true;

  static constexpr Outline outline(const Grid& grid) {
    const Range tail = tail_of(grid);
    if (tail.size == 0) return {grid.blocks()};
    const Outline cut = Cut::outline_tail(grid, tail.size);
    // Before a full wave the tail is a whole wave of shares, even if some are empty.
    return {tail.begin + (tail.begin > 0 ? grid.workers : cut.shares), cut.shared_slots};
  }

  static constexpr std::optional<WorkItem> item(const Grid& grid, Index share, Index position) {
    const Range tail = tail_of(grid);
    const Index worker = share - std::max<Index>(tail.begin - grid.workers, 0);
    if (tail.size > 0 && worker >= 0 && worker < grid.workers) {
      if (worker >= Cut::outline_tail(grid, tail.size).shares) return std::nullopt;
      return Cut::tail_item(grid, tail, worker, position);
    }
    if (position > 0) return std::nullopt;
    return grid.block(tail.size > 0 && worker >= 0 ? share - grid.workers : share);
  }

 private:
  static constexpr Range tail_of(const Grid& grid) {
    return {round_down(grid.blocks(), grid.workers), grid.blocks() % grid.workers};
  }
};

struct EvenSteps {
  static constexpr Outline outline_tail(const Grid& grid, Index blocks) {
    const Index shares = std::min(grid.workers, blocks * grid.k_steps);
    return {shares, grid.k_steps > 1 ? shares + blocks - 1 : 0};
  }

  static constexpr std::optional<WorkItem> tail_item(const Grid& grid, Range tail, Index share,
                                                     Index position) {
    const Index steps = tail.size * grid.k_steps;
    const Index shares = std::min(grid.workers, steps);
    const Range own = even_part(steps, shares, share);
    const Index block = own.begin / grid.k_steps + position;
    const Range whole{block * grid.k_steps, grid.k_steps};
    if (whole.begin >= own.end()) return std::nullopt;

    // Each piece advances the share or the block, so share + block is a unique slot number.
    const Index first = even_part_of(steps, shares, whole.begin);
    const Index last = even_part_of(steps, shares, whole.end() - 1);
    const Index begin = std::max(own.begin, whole.begin);
    return grid.block(tail.begin + block)
        .split({begin - whole.begin, std::min(own.end(), whole.end()) - begin},
               {first + block, last - first + 1}, share - first);
  }
};

struct EqualParts {
  static constexpr Outline outline_tail(const Grid& grid, Index blocks) {
    const Index parts = std::min(grid.workers / blocks, grid.k_steps);
    return {blocks * parts, parts > 1 ? blocks * parts : 0};
  }

  static constexpr std::optional<WorkItem> tail_item(const Grid& grid, Range tail, Index share,
                                                     Index position) {
    if (position > 0) return std::nullopt;
    const Index parts = outline_tail(grid, tail.size).shares / tail.size;
    const Index piece = share % parts;
    return grid.block(tail.begin + share / parts)
        .split(even_part(grid.k_steps, parts, piece), {share - piece, parts}, piece);
  }
};

}  // namespace detail

/// The tail's K steps are laid end to end and dealt evenly: a worker may get the end of one block
/// and the start of the next.
template <class Order = AnySwizzle>
struct StreamK : detail::Hybrid<detail::EvenSteps, Order> {
  static constexpr std::string_view name = "stream_k";
};

/// Each of the tail's blocks is cut into equal parts, one to a worker. It has fewer pieces to add
/// up than StreamK, and may leave workers idle.
template <class Order = AnySwizzle>
struct TailSplitK : detail::Hybrid<detail::EqualParts, Order> {
  static constexpr std::string_view name = "tail_split_k";
};

}  // namespace tilewright::schedule
