#pragma once

#include "../step.hpp"

namespace tilewright::ggml {

/// A norm of `x`, as a chain of nodes.
struct NormNodes {
  Node x;
  Norm norm;
  std::vector<Node> chain;  ///< From the last node to the first.
};

/// Returns the norm that ends in `node`, if there is one.
std::optional<NormNodes> norm_ending_in(const Fusion& fusion, Node node);

}  // namespace tilewright::ggml
