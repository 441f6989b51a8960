#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "ggml-impl.h"
#include "tensors.hpp"

namespace tilewright::ggml {

/// The nodes of a ggml graph, and who uses each. The graph may be only a part of a larger one.
class Nodes {
 public:
  /// An idle node is empty, or in a branch that this batch does not take.
  enum class Idle : std::uint8_t { skipped, kept };

  explicit Nodes(const ggml_cgraph& graph, Idle idle = Idle::skipped) {
    for (int i = 0; i < graph.n_nodes; ++i) {
      const Node node = graph.nodes[i];
      const bool is_idle = (node->flags & GGML_TENSOR_FLAG_COMPUTE) == 0 || ggml_is_empty(node);
      if (is_idle && idle == Idle::skipped) continue;
      for (const Node source : node->src) {
        if (const auto found = facts_.find(source); found != facts_.end())
          found->second.users.push_back(node);
      }
      facts_[node] = {all_.size(), ggml_node_get_use_count(&graph, i)};
      all_.push_back(node);
    }
  }

  /// The nodes that are to be computed, in order.
  std::span<const Node> all() const { return all_; }

  bool contains(Node tensor) const { return facts_.contains(tensor); }

  /// Returns the nodes from `first` up to `last`, without that.
  std::span<const Node> between(Node first, Node last) const {
    const std::size_t begin = facts_.at(first).position;
    return all().subspan(begin, facts_.at(last).position - begin);
  }

  /// Returns the users of a node whose value nothing outside these nodes can see, or else none.
  std::span<const Node> private_users(Node node) const {
    const auto found = facts_.find(node);
    if (found == facts_.end() || (node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0) return {};
    const bool is_in_place = node->view_src != nullptr && !is_view(node);
    const auto& [position, uses, users] = found->second;
    return is_in_place || uses != std::ssize(users) ? std::span<const Node>() : users;
  }

 private:
  struct Facts {
    std::size_t position;
    int uses;  ///< In the whole graph.
    std::vector<Node> users{};
  };

  std::vector<Node> all_;
  std::unordered_map<Node, Facts> facts_;
};

}  // namespace tilewright::ggml
