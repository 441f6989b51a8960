#pragma once

#include <vector>

#include "tilewright/schedule/grouped.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule::detail {

/// A block whose K steps are not those of the others.
struct RaggedBlock {
  WorkItem whole;
  Index step_cost;
  bool divisible = true;
};

/// Stream-K for such blocks, with one item to a share. The largest go first and whole. The last
/// few, and any that would keep the other workers waiting, are cut along K.
class RaggedStreamK {
 public:
  RaggedStreamK() = default;

  /// No piece costs much less than `least_piece`. For one worker nothing is cut. With a `segment`,
  /// a block that is cut at all is cut at every multiple of that many steps, and nowhere else.
  RaggedStreamK(std::span<const RaggedBlock> blocks, Index workers, Index least_piece,
                Index segment = 0) {
    std::vector<GroupLoad> loads;
    loads.reserve(blocks.size());
    for (const RaggedBlock& block : blocks)
      loads.push_back({std::ssize(loads), block.whole.k_steps.size * block.step_cost});
    // For twice the workers, so that a fast one can help a slow one.
    balance_groups(loads, workers > 1 ? 2 * workers : 1);

    items_.reserve(blocks.size());
    for (const GroupLoad& load : loads) {
      const RaggedBlock& block = blocks.data()[load.group];
      const Range all = block.whole.k_steps;
      const Index wanted = std::min({load.workers, all.size, load.cost / least_piece});
      if (wanted <= 1 || !block.divisible) {
        items_.push_back(block.whole);
      } else if (segment > 0) {
        const Index first = all.begin / segment;
        add_pieces(block.whole, ceil_div(all.end(), segment) - first, [&](Index piece) {
          return intersection(all, {(first + piece) * segment, segment});
        });
      } else {
        add_pieces(block.whole, wanted, [&](Index piece) {
          const Range steps = even_part(all.size, wanted, piece);
          return all.part(steps.begin, steps.size);
        });
      }
    }
  }

  /// Leaves the blocks whole, and in their order.
  static RaggedStreamK in_order(std::span<const RaggedBlock> blocks) {
    RaggedStreamK schedule;
    for (const RaggedBlock& block : blocks) schedule.items_.push_back(block.whole);
    return schedule;
  }

  // As a Schedule, it has its own items, whatever the grid.
  static constexpr std::string_view name = "stream_k";
  Outline outline(const Grid& /*grid*/) const { return {std::ssize(items_), shared_slots_}; }
  std::optional<WorkItem> item(const Grid& /*grid*/, Index share, Index position) const {
    return position == 0 ? std::optional(items()[static_cast<std::size_t>(share)]) : std::nullopt;
  }

  std::span<const WorkItem> items() const { return items_; }
  Index shared_slots() const { return shared_slots_; }

 private:
  void add_pieces(const WorkItem& whole, Index pieces, const auto& steps_of) {
    for (Index piece = 0; piece < pieces; ++piece)
      items_.push_back(whole.split(steps_of(piece), {shared_slots_, pieces}, piece));
    if (pieces > 1) shared_slots_ += pieces;
  }

  std::vector<WorkItem> items_;
  Index shared_slots_ = 0;
};

}  // namespace tilewright::schedule::detail
