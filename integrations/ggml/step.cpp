#include "step.hpp"

#include <unordered_set>

#include "steps/matchers.hpp"

namespace tilewright::ggml {
namespace {

/// Calls `function(user, input)` for each source of the step's nodes that is not one of them.
void for_each_input(const Step& step, const auto& function) {
  const auto visit = [&](Node node) {
    for (const Node source : node->src) {
      if (source != nullptr && std::ranges::find(step.fused, source) == step.fused.end())
        function(node, source);
    }
  };
  std::ranges::for_each(step.fused, visit);
  visit(step.result);
}

/// A fused step reads its inputs later than ggml would, and ggml reuses a tensor's memory after its
/// last use. Returns whether the inputs last until the step has ended.
bool inputs_survive(const Nodes& nodes, const Step& step) {
  bool survive = true;
  for_each_input(step, [&](Node user, Node input) {
    if (user == step.result || input->data == nullptr) return;
    const auto overwrites = [&](Node node) { return !is_view(node) && overlap(node, input); };
    if (overwrites(step.result) ||
        std::ranges::any_of(nodes.between(user, step.result), overwrites))
      survive = false;
  });
  return survive;
}

Step match(const Nodes& nodes, Node node, Handling handling) {
  if (handling == Handling::left_to_ggml) return {node};
  const Fusion fusion(nodes, handling == Handling::fused);
  for (const Matcher matcher : matchers) {
    std::optional<Step> step = matcher(fusion, node);
    if (!step) continue;
    return inputs_survive(nodes, *step) ? std::move(*step) : match(nodes, node, Handling::alone);
  }
  return {node};
}

}  // namespace

std::vector<Node> Step::inputs() const {
  std::vector<Node> all;
  for_each_input(*this, [&](Node /*user*/, Node input) { all.push_back(input); });
  return all;
}

GraphArrays Step::arrays() const {
  GraphArrays own;
  for (const Node input : inputs()) own.read(memory_of(input));
  return own.write(memory_of(result));
}

std::vector<Step> steps_of(const Nodes& nodes, const std::unordered_map<Node, Handling>& handling) {
  // Users come first, so that each takes what it can of the nodes before it. A norm with several
  // users may be fused into some, and still be stored for another.
  std::vector<Step> steps;
  std::unordered_set<Node> fused;
  std::unordered_set<Node> read;
  for (auto next = nodes.all().rbegin(); next != nodes.all().rend(); ++next) {
    const Node node = *next;
    if (is_view(node) && (read.contains(node) || nodes.private_users(node).empty()))
      read.insert(node->src[0]);
    if (is_view(node) || (fused.contains(node) && !read.contains(node))) continue;
    const auto found = handling.find(node);
    const Step& step = steps.emplace_back(
        match(nodes, node, found != handling.end() ? found->second : Handling::fused));
    fused.insert(step.fused.begin(), step.fused.end());
    for_each_input(step, [&](Node /*user*/, Node input) { read.insert(input); });
  }
  std::reverse(steps.begin(), steps.end());
  return steps;
}

}  // namespace tilewright::ggml
