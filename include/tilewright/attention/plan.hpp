#pragma once

#include "tilewright/attention/planner.hpp"

namespace tilewright {

/// How attention will run. It refers to no array, and serves every call with the same lengths,
/// heads and head sizes: so every layer of a step. It is right for any window, but balanced only
/// for its own.
class AttentionPlan {
  using Call = attention::detail::Call;

 public:
  int workers() const { return recipe_.workers; }
  FusedChoice::Tile tile() const { return {recipe_.blocking.rows, recipe_.blocking.keys}; }

  /// How many consecutive key heads an item covers.
  Index item_heads() const { return recipe_.blocking.heads; }

  /// The size of the workspace, for the call that the plan was made with.
  Index workspace_bytes() const { return workspace_bytes_; }

  /// Returns the items in running order. An item's batch is a sequence, its column its first key
  /// head, and its row a tile of each head's queries, token by token. Its K steps are tiles of
  /// keys.
  std::span<const schedule::WorkItem> work() const { return work_; }

 private:
  template <class Storage, class Variant, class TargetList>
  friend class Attention;

  AttentionPlan(const attention::detail::Recipe& recipe, const Call& call, Index workspace_bytes)
      : recipe_(recipe),
        workspace_bytes_(workspace_bytes),
        sizes_(sizes_of(call)),
        work_(recipe.schedule.items().begin(), recipe.schedule.items().end()) {
    recipe_.source = {};  // The plan may outlive a tuning.
    for (schedule::WorkItem& item : work_) item.column *= item_heads();
    for (const attention::Sequence& sequence : call.sequences)
      lengths_.push_back(lengths_of(sequence));
  }

  static std::array<Index, 4> sizes_of(const Call& call) {
    return {call.heads(), call.key_heads(), call.queries.columns(), call.out.columns()};
  }

  static std::pair<Index, Index> lengths_of(const attention::Sequence& sequence) {
    return {sequence.queries.size, sequence.keys.size};
  }

  Status check_serves(const Call& call, const Context& context) const {
    if (const bool invariant = recipe_.blocking.batch_invariant;
        context.resolved_batch_invariant() != invariant) {
      return invalid_value("the plan was made with batch-invariant mode ", invariant ? "on" : "off",
                           "; it must be so now");
    }
    if (sizes_of(call) != sizes_) {
      return invalid_value("the plan is for ", sizes_[0], " query heads and ", sizes_[1],
                           " key heads, of sizes ", sizes_[2], " and ", sizes_[3],
                           "; the arrays must have those");
    }
    if (std::ranges::equal(call.sequences, lengths_, {}, lengths_of)) return {};
    return invalid_value(
        "the plan is for other sequences; each must have the numbers of queries and "
        "keys that it was made with");
  }

  attention::detail::Recipe recipe_;
  Index workspace_bytes_;
  std::array<Index, 4> sizes_;
  std::vector<schedule::WorkItem> work_;
  std::vector<std::pair<Index, Index>> lengths_;
};

}  // namespace tilewright
