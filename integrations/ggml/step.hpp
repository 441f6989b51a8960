#pragma once

#include <unordered_map>

#include "nodes.hpp"
#include "recorder.hpp"

// A step is one of ggml's nodes, with any earlier nodes that the same operator computes on the way.

namespace tilewright::ggml {

struct Step {
  Node result;
  std::vector<Node> fused{};  ///< Their values are not stored.

  /// Calls the operators. If it is empty, ggml's CPU code computes the node.
  std::function<Status(Recorder&)> record{};

  /// The inputs that it reads through `Recorder::weights`, and that may therefore be packed.
  std::vector<Node> weights{};

  /// Returns the tensors that it reads.
  std::vector<Node> inputs() const;

  GraphArrays arrays() const;
};

/// What a matcher may fuse.
class Fusion {
 public:
  Fusion(const Nodes& nodes, bool is_allowed) : nodes_(nodes), is_allowed_(is_allowed) {}

  const Nodes& nodes() const { return nodes_; }

  /// Returns all the users of a node that need not be stored, or else none.
  std::span<const Node> users(Node node) const {
    return is_allowed_ ? nodes_.private_users(node) : std::span<const Node>();
  }

  /// Whether the node's one user may compute it on the way. Steps keep such values as f32.
  bool takes(Node node) const { return users(node).size() == 1 && node->type == GGML_TYPE_F32; }
  bool takes(Node node, ggml_op op) const { return node->op == op && takes(node); }

 private:
  const Nodes& nodes_;
  bool is_allowed_;
};

/// How much of a node is ours. It drops by one each time that an operator refuses the node's step.
enum class Handling : std::uint8_t { fused, alone, left_to_ggml };

/// Divides the nodes into steps, in order. Before the tensors have memory, it fuses all that it
/// can. Afterwards it fuses only where that memory allows.
std::vector<Step> steps_of(const Nodes& nodes,
                           const std::unordered_map<Node, Handling>& handling = {});

}  // namespace tilewright::ggml
