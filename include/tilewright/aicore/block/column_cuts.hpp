#pragma once

#include <set>

#include "tilewright/aicore/block/dataflow.hpp"

namespace tilewright::aicore::detail {

/// A device's tile begins at a line of 32 bytes. This cuts each temporary that is used from within
/// a line, such as the state of a softmax, into several. A node that spans a cut becomes several
/// too.
class ColumnCuts {
 public:
  explicit ColumnCuts(Dataflow& flow) : flow_(flow) {}

  void apply() && {
    find_cuts();
    if (cuts_.empty()) return;
    while (spread_cuts()) {
    }
    for (const int number : std::exchange(flow_.order, {})) cut_node(number);
  }

 private:
  bool is_temporary(const Operand& own) const { return own.value >= 0 && !flow_.is_external(own); }

  /// A write's end matters too, as a device may write the rest of its last line.
  void find_cuts() {
    std::vector<Range> hulls(flow_.values.size());
    for (const Operand& own : flow_.operands) {
      if (is_temporary(own)) nth(hulls, own.value) = hull(nth(hulls, own.value), own.columns);
    }
    const auto add = [&](const Operand& own, Index column, Index line) {
      const Range all = nth(hulls, own.value);
      if (column > all.begin && column < all.end() &&
          (line == 0 || (column - all.begin) % line != 0))
        cuts_[own.value].insert(column);
    };
    for (const Operand& own : flow_.operands) {
      if (!is_temporary(own)) continue;
      const Index line = line_bytes / element_bytes(flow_.value_of(own).dtype);
      add(own, own.columns.begin, line);
      if (own.writes) add(own, own.columns.end(), line);
    }
    for (const Operand& own : flow_.operands) {
      if (own.columns.size == 1 && cuts_.contains(own.value)) add(own, own.columns.begin, 0);
    }
  }

  /// Returns the cuts within a node's operands, counted from their first columns.
  std::set<Index> cuts_within(const Node& node) const {
    std::set<Index> all;
    for (const Operand& own : flow_.operands_of(node)) {
      const auto found = cuts_.find(own.value);
      if (found == cuts_.end()) continue;
      for (const Index cut : found->second) {
        if (cut > own.columns.begin && cut < own.columns.end()) all.insert(cut - own.columns.begin);
      }
    }
    const VectorOperation* const operation = node.operation;
    if (!all.empty() &&
        (node.kind != Node::Kind::vector || (operation != nullptr && !operation->is_elementwise))) {
      throw tilewright::detail::Refusal(invalid_value(
          "a tile is used whole by '", operation != nullptr ? operation->name : "matmul",
          "', and also in parts that meet at column ", *all.begin(),
          "; on a device, its parts must meet at multiples of 32 bytes"));
    }
    return all;
  }

  /// Cuts all the operands of a node alike. Returns whether that made any new cut.
  bool spread_cuts() {
    bool has_more = false;
    for (const Node& node : flow_.nodes) {
      for (const Index cut : cuts_within(node)) {
        for (const Operand& own : flow_.operands_of(node)) {
          if (is_temporary(own) && cut < own.columns.size)
            has_more |= cuts_[own.value].insert(own.columns.begin + cut).second;
        }
      }
    }
    return has_more;
  }

  void cut_node(int number) {
    Node node = nth(flow_.nodes, number);
    const std::vector whole(flow_.operands_of(node).begin(), flow_.operands_of(node).end());
    std::set<Index> ends = cuts_within(node);
    const bool is_cut = !ends.empty();
    ends.insert(whole.empty() ? 0 : whole[0].columns.size);
    for (Index begin = 0; const Index end : ends) {
      std::vector<Operand> parts = whole;
      for (Operand& own : parts) {
        if (is_cut && own.columns.size > 1) own.columns = own.columns.part(begin, end - begin);
        own.value = value_for(own);
      }
      if (std::exchange(begin, end) > 0) {
        ++node.site;
        flow_.add(node, parts);
      } else {
        std::ranges::copy(parts, flow_.operands_to_change(node).begin());
        flow_.order.push_back(number);
      }
    }
  }

  /// The part before the first cut stays the value that it was.
  int value_for(const Operand& own) {
    const auto found = cuts_.find(own.value);
    if (found == cuts_.end() || own.columns.begin < *found->second.begin()) return own.value;
    const std::pair part{own.value, *std::prev(found->second.upper_bound(own.columns.begin))};
    const auto [known, is_new] = parts_.try_emplace(part);
    if (is_new) {
      const Value whole = flow_.value_of(own);
      const auto label = flow_.labels.find(part);
      known->second = flow_.temporary(whole.dtype, 0, 0).value;
      flow_.values.back().name = label != flow_.labels.end() ? label->second : whole.name;
    }
    return known->second;
  }

  Dataflow& flow_;
  std::map<int, std::set<Index>> cuts_;
  std::map<std::pair<int, Index>, int> parts_;  // By the old value and the first column.
};

}  // namespace tilewright::aicore::detail
