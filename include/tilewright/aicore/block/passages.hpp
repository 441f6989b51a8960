#pragma once

#include "tilewright/aicore/block/dataflow.hpp"

// A stage may join nodes of any items, in more ways than examples could show. So emitted code has a
// text for each passage of the body, and a stage is a list of those.

namespace tilewright::aicore::detail {

/// Gives each node its `place`. A passage begins with an item, a heading or a load.
inline void number_passages(Dataflow& flow) {
  Index place = 0;
  const char* heading = nullptr;
  for (const int number : flow.order) {
    Node& node = nth(flow.nodes, number);
    const bool loads = node.is_copy() && flow.is_external(flow.operands_of(node)[1]);
    const bool begins = std::exchange(heading, node.heading) != node.heading || loads ||
                        std::ranges::binary_search(flow.first_nodes, number);
    node.place = place += begins ? 2 : 1;
  }
}

struct Passage {
  Range positions;  ///< Among its stage's nodes.
  const char* title = nullptr;
};

/// Says what a vector node does, such as "top = maximum".
inline std::string action_of(const Dataflow& flow, const Node& node) {
  const auto operands = flow.operands_of(node);
  std::string result = flow.value_of(operands[0]).name;
  const std::string source =
      node.operation != nullptr ? node.operation->name : flow.value_of(operands[1]).name;
  if (source != result) return result + " = " + source;
  if (node.operation != nullptr) return result;
  return (flow.is_external(operands[1]) ? "load " : "convert ") + result;
}

/// The passages of a vector stage. Those of one title share their text.
class Passages {
 public:
  /// It borrows the arguments.
  Passages(const Dataflow& flow, std::span<const int> stage) : flow_(flow), stage_(stage) {
    for (Index position = 0; position < std::ssize(stage); ++position) {
      if (position == 0 || node(position).place != node(position - 1).place + 1)
        all_.push_back({position, 0});
      ++all_.back().size;
    }
  }

  /// Returns `height`, or a lower one if a kernel has text only for such strips.
  Index known_height(Index height, const Bin& bin) const {
    for (Index lower = height; !bin.titles.empty(); lower = ceil_div(lower, 2)) {
      const auto is_known = [&](Range own) { return bin.titles.contains(title_of(own, lower)); };
      if (std::ranges::all_of(all_, is_known)) return lower;
      if (lower <= 1) break;
    }
    return height;
  }

  std::vector<Passage> titled(Index height, Transcript& transcript) const {
    std::vector<Passage> passages;
    passages.reserve(all_.size());
    for (const Range own : all_) passages.push_back({own, transcript.keep(title_of(own, height))});
    return passages;
  }

 private:
  const Node& node(Index position) const { return nth(flow_.nodes, nth(stage_, position)); }

  std::string title_of(Range positions, Index height) const {
    const char* const heading = node(positions.begin).heading;
    std::string title =
        heading != nullptr ? heading + std::string(", in strips of ") : "Strips of ";
    title += std::to_string(height);
    for (Index position = positions.begin; position < positions.end(); ++position)
      title.append(position == positions.begin ? ": " : ", ")
          .append(action_of(flow_, node(position)));
    return title;
  }

  const Dataflow& flow_;
  std::span<const int> stage_;
  std::vector<Range> all_;
};

}  // namespace tilewright::aicore::detail
