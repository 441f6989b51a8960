#pragma once

#include <vector>

#include "tilewright/schedule/grouped.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::schedule {

/// A block with a depth and a cost of its own, such as one sequence's queries or one expert's
/// tokens.
struct RaggedBlock {
  WorkItem whole;
  Index step_cycles;  ///< About how long each of its steps takes.
  bool divisible = true;
};

/// How Ragged cuts blocks.
struct RaggedCuts {
  Index workers = 1;  ///< With one, nothing is cut.
  Index least_piece_cycles = 1;

  /// If it is positive, a block that is cut at all is cut at every multiple of this many steps, and
  /// nowhere else. The body promises to sum such segments apart even in a whole block, so the
  /// schedule is allowed in batch-invariant mode.
  Index segment = 0;
};

/// Stream-K for a tile program whose blocks differ in depth and cost. Each share is one item. The
/// largest blocks go first and whole. The last few, and any that would keep the other workers
/// waiting, are split along their depth.
class Ragged {
 public:
  static constexpr std::string_view name = "ragged";

  /// An item that is not split is a whole block, however few of the grid's steps it has.
  static constexpr bool is_ragged = true;

  bool fixed_cuts = false;

  Ragged() = default;

  Ragged(std::span<const RaggedBlock> blocks, const RaggedCuts& cuts)
      : fixed_cuts(cuts.segment > 0) {
    std::vector<detail::GroupLoad> loads;
    loads.reserve(blocks.size());
    for (const RaggedBlock& block : blocks)
      loads.push_back({std::ssize(loads), block.whole.k_steps.size * block.step_cycles});
    // Cutting for twice the workers lets a fast one help a slow one.
    detail::balance_groups(loads, cuts.workers > 1 ? 2 * cuts.workers : 1);

    items_.reserve(blocks.size());
    for (const detail::GroupLoad& load : loads) {
      const RaggedBlock& block = blocks.data()[load.group];
      const Range all = block.whole.k_steps;
      const Index wanted = std::min(
          {load.workers, all.size, load.cost / std::max<Index>(cuts.least_piece_cycles, 1)});
      if (wanted <= 1 || !block.divisible) {
        items_.push_back(block.whole);
      } else if (const Index segment = cuts.segment; segment > 0) {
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
  static Ragged in_order(std::span<const RaggedBlock> blocks) {
    Ragged schedule;
    for (const RaggedBlock& block : blocks) schedule.items_.push_back(block.whole);
    return schedule;
  }

  Outline outline(const Grid& /*grid*/) const { return {std::ssize(items_), shared_slots_}; }

  std::optional<WorkItem> item(const Grid& /*grid*/, Index share, Index position) const {
    return position == 0 ? std::optional(items()[static_cast<std::size_t>(share)]) : std::nullopt;
  }

  /// Returns the items in running order.
  std::span<const WorkItem> items() const { return items_; }

 private:
  void add_pieces(const WorkItem& whole, Index pieces, const auto& steps_of) {
    for (Index piece = 0; piece < pieces; ++piece)
      items_.push_back(whole.split(steps_of(piece), {shared_slots_, pieces}, piece));
    if (pieces > 1) shared_slots_ += pieces;
  }

  std::vector<WorkItem> items_;
  Index shared_slots_ = 0;
};

}  // namespace tilewright::schedule
