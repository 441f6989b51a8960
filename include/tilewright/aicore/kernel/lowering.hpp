#pragma once

#include "tilewright/aicore/block/cube_stage.hpp"
#include "tilewright/aicore/block/vector_stage.hpp"

namespace tilewright::aicore::detail {

/// Records a Dataflow as the operations of one group, without flags. `lag` is the Pipeliner's.
inline void lower(Program& program, Index group, Dataflow flow, const CubeTiling& tiling,
                  Index lag) {
  const std::vector<Stage> stages = Pipeliner(flow, lag, {tiling.rows, tiling.columns, 0}).stages();

  // Loads have the first part of L1, and operands that stay there have what is left.
  Core& cube = program.cube(group);
  const Index all = program.chip().capacity(Memory::l1);
  Index for_loads = 0;
  bool has_temporaries = false;
  for (const Node& node : flow.nodes) {
    if (node.kind != Node::Kind::product) continue;
    for_loads = std::max(for_loads, tiling.l1_bytes(flow, node));
    for (const Operand& operand : flow.operands_of(node).subspan(1))
      has_temporaries |= !flow.is_external(operand);
  }
  if (for_loads > all) refuse_overflow(cube, Memory::l1, "they need", for_loads);
  if (tiling.across_blocks) for_loads = has_temporaries ? std::max(for_loads, all / 2) : all;

  const Tile l1 = whole_scratchpad(cube, Memory::l1);
  Placement placement(program, group, flow, stages, l1, {for_loads, all - for_loads}, tiling.rows);
  CubeStages products(cube, program.transcript(), flow, placement, tiling, l1, {0, for_loads},
                      tiling.shuffle_k ? group : 0);
  VectorStages vectors(program, group, flow, placement);
  for (Index number = 0; number < std::ssize(stages) && program.is_recording(); ++number) {
    const Stage& stage = nth(stages, number);
    const Node& first = nth(flow.nodes, stage[0]);
    const auto begin = [](Core& core) {
      return core.section("stage", "Each stage of this core's work, in the pipeline's order",
                          Form::fenced);
    };
    const std::array sections{begin(cube), begin(program.vector(group, 0)),
                              begin(program.vector(group, 1))};
    if (first.kind == Node::Kind::product) products.record(first, number);
    if (first.kind == Node::Kind::vector) vectors.record(stage, number);
    if (first.kind == Node::Kind::barrier) vectors.record(nth(flow.barriers, first.barrier));
    placement.finish(stage, number);
  }
}

}  // namespace tilewright::aicore::detail
