#pragma once

#include <vector>

#include "tilewright/schedule/grouped.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule::detail {

/// A block whose K steps are not those of the others.
struct RaggedBlock {
  WorkItem whole;
  Index step_cost;
};

/// Stream-K for such blocks, with one item to a share. The largest go first and whole. The last
/// few, and any that would keep the other workers waiting, are cut along K.
class RaggedStreamK {
 public:
  RaggedStreamK() = default;

  /// No piece costs much less than `least_piece`. For one worker nothing is cut.
  RaggedStreamK(std::span<const RaggedBlock> blocks, Index workers, Index least_piece) {
    std::vector<GroupLoad> loads;
    loads.reserve(blocks.size());
    for (const RaggedBlock& block : blocks)
      loads.push_back({std::ssize(loads), block.whole.k_steps.size * block.step_cost});
    // For twice the workers, so that a fast one can help a slow one.
    balance_groups(loads, workers > 1 ? 2 * workers : 1);

    items_.reserve(blocks.size());
    for (const GroupLoad& load : loads) {
      const WorkItem& whole = blocks.data()[load.group].whole;
      const Index pieces =
          std::max<Index>(std::min({load.workers, whole.k_steps.size, load.cost / least_piece}), 1);
      for (Index piece = 0; piece < pieces; ++piece) {
        const Range steps = even_part(whole.k_steps.size, pieces, piece);
        items_.push_back(whole.split(whole.k_steps.part(steps.begin, steps.size),
                                     {shared_slots_, pieces}, piece));
      }
      if (pieces > 1) shared_slots_ += pieces;
    }
  }

  /// Leaves the blocks whole, and in their order.
  static RaggedStreamK in_order(std::span<const RaggedBlock> blocks) {
    RaggedStreamK schedule;
    for (const RaggedBlock& block : blocks) schedule.items_.push_back(block.whole);
    return schedule;
  }

  std::span<const WorkItem> items() const { return items_; }
  Index shared_slots() const { return shared_slots_; }

 private:
  std::vector<WorkItem> items_;
  Index shared_slots_ = 0;
};

}  // namespace tilewright::schedule::detail
