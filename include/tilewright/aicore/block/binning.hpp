#pragma once

#include "tilewright/aicore/arch/program.hpp"
#include "tilewright/aicore/block/column_cuts.hpp"
#include "tilewright/aicore/block/passages.hpp"

// A device's buffers have sizes that are fixed in the kernel's text, and a tile program's tiles
// have only those of one shape. So examples show how large each operand gets, and every shape is
// then lowered with that much room.

namespace tilewright::aicore::detail {

/// A temporary that has no label is named for what first wrote it.
inline void name_values(Dataflow& flow, const Program& program) {
  for (Value& value : flow.values) {
    if (value.is_external())
      value.name =
          program.transcript()->keep(program.array_name(nth(flow.pieces, value.pieces.begin)));
  }
  for (const auto& [part, label] : flow.labels) {
    if (part.first >= 0 && part.second == 0) nth(flow.values, part.first).name = label;
  }
  for (const Node& node : flow.nodes) {
    const auto operands = flow.operands_of(node);
    for (std::size_t i = operands.size(); i-- > 0;) {
      if (operands[i].value < 0) continue;
      const char*& name = nth(flow.values, operands[i].value).name;
      if (name != nullptr) continue;
      if (i > 0 || (node.is_copy() && operands[1].value < 0)) {
        name = "tile";
      } else if (node.is_copy()) {
        name = flow.value_of(operands[1]).name;
      } else {
        name = node.operation != nullptr ? node.operation->name : "product";
      }
    }
  }
}

inline std::uint64_t mixed(std::uint64_t hash, std::uint64_t more) {
  hash = (hash ^ more) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

/// A place in the body is known by what its node does, and the last few nodes of its item did. Two
/// places that look alike only share their room.
inline void find_sites(Dataflow& flow) {
  const std::hash<std::string_view> hash;
  std::array<std::uint64_t, 3> recent{};
  for (Node& node : flow.nodes) {
    if (std::ranges::binary_search(flow.first_nodes, &node - flow.nodes.data())) recent = {};
    std::shift_left(recent.begin(), recent.end(), 1);
    recent.back() = hash(node.is_copy() || node.operation == nullptr ? "" : node.operation->name);
    for (const Operand& own : flow.operands_of(node)) {
      if (own.value < 0) continue;
      const auto label = flow.labels.find({own.value, own.columns.begin});
      recent.back() =
          mixed(recent.back(),
                hash(label != flow.labels.end() ? label->second : flow.value_of(own).name));
    }
    for (const std::uint64_t one : recent) node.site = mixed(node.site, one);
  }
}

/// Decides by the room, and not by this shape's extents, which inputs of a vector node repeat.
inline void settle_broadcasts(Node& node, std::span<Operand> operands) {
  const Operand& result = operands[0];
  node.most_extent = result.cut == Cut::rows ? result.most.rows : result.most.columns;
  for (Operand& own : operands.subspan(1)) {
    if (own.value < 0 || (!node.is_copy() && !node.operation->is_elementwise)) continue;
    if (own.rows.size < result.rows.size) own.most.rows = 1;
    if (own.columns.size < result.columns.size) own.most.columns = 1;
    const bool repeats_down = own.most.rows == 1 && result.most.rows > 1;
    if (repeats_down) own.cut = Cut::none;
    if (node.is_copy() && (repeats_down || (own.most.columns == 1 && result.most.columns > 1)))
      node.operation = &broadcasting();
  }
}

/// Returns the most strips of Scratch that the emitter's VectorWriter needs for a vector node.
inline Index scratch_strips(const Dataflow& flow, const Node& node) {
  const auto own = flow.operands_of(node);
  const auto type = [&](std::size_t i) { return flow.value_of(own[i]).dtype; };
  if (node.operation == nullptr) {
    if (type(0) == type(1)) return 0;
    // One instruction casts between f32 and a wide type, once they have one pitch.
    const bool is_direct =
        (type(0) == DType::f32 || type(1) == DType::f32) && !is_byte(type(0)) && !is_byte(type(1));
    return is_direct ? 1 : Scratch::most_strips;
  }
  // A reduction of rows has partial results.
  if (!node.operation->is_elementwise) return own[0].cut == Cut::rows ? 1 : 0;
  if (node.operation->cost.instructions > 1 || type(0) != DType::f32) return Scratch::most_strips;
  // A single instruction needs each input that repeats to be spread out first.
  return std::ranges::count_if(own.subspan(1), [&](const Operand& one) {
    return one.value < 0 || one.room() != own[0].room();
  });
}

/// Makes a Dataflow ready to be lowered for emitted code. If the Transcript has a learner, it
/// only adds this shape to that, and returns false.
inline bool fit_to_bin(Dataflow& flow, const Program& program) {
  const auto& known = program.transcript()->bin->extents;
  Bin* const learner = program.transcript()->learner;
  name_values(flow, program);
  find_sites(flow);
  ColumnCuts(flow).apply();
  number_passages(flow);
  for (Node& node : flow.nodes) {
    const std::span<Operand> operands = flow.operands_to_change(node);
    std::uint64_t key = node.site;
    for (Operand& own : operands) {
      key = mixed(key, 1);
      if (learner != nullptr) {
        auto& [rows, columns] = learner->extents[key];
        rows = hull(rows, {own.rows.size, 1});
        columns = hull(columns, {own.columns.size, 1});
        continue;
      }
      // An extent that varies may not have been at its largest, so it is rounded up.
      const auto most = [](Index extent, Range seen) {
        return room_for(extent, seen.size == 1 ? seen.begin : room_for(seen.end() - 1, 1));
      };
      const auto found = known.find(key);
      const auto [rows, columns] = found != known.end() ? found->second : std::array<Range, 2>{};
      own.most = {most(own.rows.size, rows), most(own.columns.size, columns)};
    }
    if (node.kind == Node::Kind::vector && learner == nullptr) settle_broadcasts(node, operands);
  }
  return flow.is_binned = learner == nullptr;
}

}  // namespace tilewright::aicore::detail
