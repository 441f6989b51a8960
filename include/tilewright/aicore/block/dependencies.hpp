#pragma once

#include <set>

#include "tilewright/aicore/block/dataflow.hpp"

namespace tilewright::aicore::detail {

/// For each node of a Dataflow, the earlier nodes since the last barrier that it must follow.
class Dependencies {
 public:
  struct Edge {
    int node;

    /// Whether they meet in different places of the caller's arrays, so that the earlier must have
    /// done all its rows before the later does any.
    bool is_shifted;
  };

  explicit Dependencies(const Dataflow& flow)
      : flow_(flow), of_node_(flow.nodes.size()), temporaries_(flow.values.size()) {
    for (const Operand& operand : flow.operands) {
      if (operand.writes && flow.is_external(operand))
        flow.for_each_piece(operand, [&](const Tile& tile, Range) { written_.insert(tile.owner); });
    }
    for (const int number : flow.order) {
      const Node& node = nth(flow.nodes, number);
      if (node.kind == Node::Kind::barrier) arrays_.clear();
      const Index first = std::ssize(edges_);
      for (const Operand& operand : flow.operands_of(node)) add(number, operand);
      nth(of_node_, number) = {first, std::ssize(edges_) - first};
    }
  }

  std::span<const Edge> of(int node) const {
    const Range own = nth(of_node_, node);
    return {edges_.data() + own.begin, static_cast<std::size_t>(own.size)};
  }

 private:
  struct Access {
    int node;
    Range rows;
    Range columns;
    Index top;  // The row of its operand at which it begins.
  };

  struct History {
    std::vector<Access> writes;
    std::vector<Access> reads;
  };

  void add(int node, const Operand& operand) {
    if (operand.value < 0) return;
    if (!flow_.is_external(operand))
      return add({node, operand.rows, operand.columns, operand.rows.begin}, operand.writes,
                 nth(temporaries_, operand.value));
    if (!written_.contains(nth(flow_.pieces, flow_.value_of(operand).pieces.begin).owner)) return;
    flow_.for_each_piece(operand, [&](const Tile& tile, Range rows) {
      add({node, tile.box_rows, tile.box_columns, rows.begin}, operand.writes,
          arrays_[{tile.owner, tile.matrix}]);
    });
  }

  void add(const Access& own, bool writes, History& history) {
    const auto follow = [&](const Access& other) {
      const Range rows = intersection(own.rows, other.rows);
      const Range columns = intersection(own.columns, other.columns);
      if (rows.size == 0 || columns.size == 0) return false;
      if (other.node != own.node)
        edges_.push_back({other.node, own.rows.begin - own.top != other.rows.begin - other.top});
      return writes && rows == other.rows && columns == other.columns;
    };
    std::erase_if(history.writes, follow);
    if (writes) std::erase_if(history.reads, follow);
    (writes ? history.writes : history.reads).push_back(own);
  }

  const Dataflow& flow_;
  std::vector<Edge> edges_;
  std::vector<Range> of_node_;
  std::set<int> written_;
  std::vector<History> temporaries_;
  std::map<std::pair<int, Index>, History> arrays_;
};

}  // namespace tilewright::aicore::detail
