#pragma once

#include "tilewright/aicore/block/staged.hpp"
#include "tilewright/aicore/tile/copy.hpp"

namespace tilewright::aicore::detail {

/// Loads one value for each column of a block from GM, through L1, into the bias table or the
/// fixpipe buffer.
class RowLoader {
 public:
  /// Returns the bytes that a row takes in the table. It takes as many again in L1.
  static Index bytes(Index columns) { return round_up(columns * bytes_of<f32>, line_bytes); }

  RowLoader(Core& core, Memory table, Index columns)
      : core_(core),
        in_l1_(core, Pipe::mte2, table == Memory::bias ? Pipe::mte1 : Pipe::fix, 1,
               [&] {
                 return core.allocate(Memory::l1, DType::f32, Format::row, 1, columns, "row_l1");
               }),
        table_(core.allocate(table, DType::f32, Format::row, 1, columns,
                             table == Memory::bias ? "bias" : "scales")) {}

  const Tile& table() const { return table_; }

  /// Loads a row, and returns the part of the table that holds it.
  Tile load(const Tile& row) {
    const auto held = [&](const Tile& stage) { return stage.retyped(row.dtype).corner_for(row); };
    in_l1_.produce([&](const Tile& stage) { copy(core_, row, held(stage)); });
    in_l1_.consume([&](const Tile& stage) { copy(core_, held(stage), table_.corner_for(row)); });
    return table_.corner_for(row);
  }

  void drain() { in_l1_.drain(); }

 private:
  Core& core_;
  Staged<> in_l1_;
  Tile table_;
};

}  // namespace tilewright::aicore::detail
