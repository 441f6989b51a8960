#pragma once

#include <map>
#include <vector>

#include "tilewright/schedule/one_of.hpp"

// A test for a new schedule. The kernel trusts what a schedule tells it.

namespace tilewright::schedule {
namespace detail {

/// Records a schedule's items, and checks them against its Outline.
class Audit {
 public:
  Audit(const Grid& grid, const Outline& outline)
      : grid_(grid), outline_(outline), blocks_(static_cast<std::size_t>(grid.blocks())) {}

  /// Records the next item. Returns what is wrong with it, or null.
  const char* add(const WorkItem& item) {
    if (!within(item.batch, grid_.batches) || !within(item.row, grid_.rows) ||
        !within(item.column, grid_.columns) || item.k_steps.begin < 0 || item.k_steps.size < 1 ||
        item.k_steps.end() > grid_.k_steps) {
      return "is empty or outside the grid";
    }
    const Index number = (item.batch * grid_.rows + item.row) * grid_.columns + item.column;
    Block& block = blocks_[static_cast<std::size_t>(number)];
    if (!block.pieces.empty() && block.slots != item.slots) {
      return "names other slots than its block's earlier pieces";
    }
    block.slots = item.slots;
    block.pieces.push_back(item.k_steps);

    if (item.slots.size > 0) {
      if (!within(item.slot - item.slots.begin, item.slots.size) || item.slots.begin < 0 ||
          item.slots.end() > outline_.shared_slots) {
        return "has a slot outside the outline's";
      }
      return ++shared_uses_[item.slot] > 1 ? "has a slot that another item has" : nullptr;
    }
    if (item.k_steps.size == grid_.k_steps) return nullptr;
    if (!within(item.slot, outline_.own_slots)) return "has a slot outside the outline's";
    const auto held = carried_.try_emplace(item.slot, number, 0).first;
    if (held->second != std::pair(number, item.k_steps.begin)) {
      return "does not go on from the sums in its slot";
    }
    held->second.second = item.k_steps.end();
    if (item.k_steps.end() == grid_.k_steps) carried_.erase(held);
    return nullptr;
  }

  bool carries_sums() const { return !carried_.empty(); }

  Status check_cover() {
    for (std::size_t number = 0; number < blocks_.size(); ++number) {
      auto& [pieces, slots] = blocks_[number];
      std::sort(pieces.begin(), pieces.end(), [](Range x, Range y) { return x.begin < y.begin; });
      Index covered = 0;
      for (const Range piece : pieces) covered = piece.begin == covered ? piece.end() : -1;
      if (covered != grid_.k_steps) {
        return invalid_value("the K steps of block ", number, " are not covered exactly once");
      }
      if (slots.size > 0 && slots.size != std::ssize(pieces)) {
        return invalid_value("block ", number, " has ", pieces.size(), " pieces for ", slots.size,
                             " slots");
      }
    }
    return {};
  }

 private:
  struct Block {
    std::vector<Range> pieces;
    Range slots;
  };

  static bool within(Index value, Index size) { return value >= 0 && value < size; }

  Grid grid_;
  Outline outline_;
  std::vector<Block> blocks_;
  std::map<Index, int> shared_uses_;
  std::map<Index, std::pair<Index, Index>> carried_;  // By slot: the block, and its next step.
};

}  // namespace detail

/// Checks that each K step of each block is covered exactly once, and that the slots are used as
/// WorkItem asks. Blocks are numbered row by row.
template <class S>
Status verify(const S& schedule, const Grid& grid) {
  if (grid.blocks() == 0) return {};
  const Outline outline = schedule.outline(grid);
  detail::Audit audit(grid, outline);
  for (Index share = 0; share < outline.shares; ++share) {
    for (Index position = 0; const auto item = schedule.item(grid, share, position); ++position) {
      if (const char* fault = audit.add(*item)) {
        return invalid_value("item ", position, " of share ", share, " ", fault);
      }
    }
    if (audit.carries_sums()) return invalid_value("share ", share, " leaves a block unfinished");
  }
  return audit.check_cover();
}

}  // namespace tilewright::schedule
