#pragma once

#include "tilewright/attention/scorer.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/tile/lookahead.hpp"

namespace tilewright::block::detail {

using tilewright::detail::ScratchAllocator;

/// How the attention loop is to run.
struct AttentionBlocking {
  Index key_size = 0;  ///< A head's.
  Index value_size = 0;
  Index rows = 1;   ///< Queries to a block, for each of its key heads.
  Index heads = 1;  ///< Key heads to a block. They take turns at each tile.
  Index keys = 1;   ///< To a tile: whole panels.
  Index strip_rows = 1;

  /// Up to this many rows read keys and values where they lie. More share a copy.
  Index streamed_rows = 0;

  /// Whether each sum must be one chain, whatever the other rows.
  bool batch_invariant = false;

  /// In that mode, the keys are taken in segments of this many tiles. Each is weighed on its own,
  /// and they are merged in order, so that the bits are the same if other workers take some.
  Index segment_tiles() const { return batch_invariant ? ceil_div(512, keys) : 0; }
};

/// Rows of whole vectors, which share no cache sets.
inline RowMajor<f32> take_rows(ScratchAllocator& memory, Index rows, Index columns) {
  const Index stride = (ceil_div(columns, tile::panel_width) | 1) * tile::panel_width;
  return row_major(memory.take<f32>(rows * stride), rows, columns, stride);
}

inline tile::detail::RunningRows take_running_rows(ScratchAllocator& memory, Index rows,
                                                   Index columns) {
  return {take_rows(memory, rows, columns), memory.take<f32>(rows), memory.take<f32>(rows)};
}

/// Some keys that follow each other in memory, and their values.
struct StreamedRun {
  Range numbers;
  Index room;  ///< How many may be read from the first on: to the end of its page or matrix.
  const void* keys;
  const void* values;
};

/// How far ahead those are prefetched.
inline constexpr Index runs_ahead = tile::Lines::streams;

/// One worker's memory. None of it grows with a sequence's length.
struct AttentionScratch {
  QueryRow* rows;
  StreamedRun* runs;
  RowMajor<f32> queries;
  tile::detail::RunningRows running;
  tile::detail::RunningRows segment;
  RowMajor<f32> scores;
  RowMajor<f32> mixed;     ///< A strip's share of one tile's values.
  RowMajor<f32> gathered;  ///< A panel's worth of keys or values.
  RowMajor<f32> narrowed;  ///< A strip, in the atom's type.
  RowMajor<f32> scales;    ///< Of a tile's keys, and of its values.
  std::byte* key_panels;
  std::byte* value_panels;

  AttentionScratch(const AttentionBlocking& size, ScratchAllocator& memory)
      : rows(memory.take<QueryRow>(size.heads * size.rows)),
        runs(memory.take<StreamedRun>(size.keys + 2 * runs_ahead)),
        queries(take_rows(memory, size.heads * size.rows, size.key_size)),
        running(take_running_rows(memory, size.heads * size.rows, size.value_size)),
        segment(take_running_rows(memory, size.batch_invariant ? size.heads * size.rows : 0,
                                  size.value_size)),
        scores(take_rows(memory, size.strip_rows, size.keys)),
        mixed(take_rows(memory, size.strip_rows, size.value_size)),
        gathered(take_rows(memory, tile::panel_width, std::max(size.key_size, size.value_size))),
        narrowed(take_rows(memory, size.strip_rows, std::max(size.key_size, size.keys))),
        scales(take_rows(memory, 2, size.keys)),
        key_panels(
            memory.take<std::byte>(tile::packed_bytes<f32, 1>(size.key_size + 1, size.keys))),
        value_panels(
            memory.take<std::byte>(tile::packed_bytes<f32, 1>(size.keys, size.value_size))) {}
};

}  // namespace tilewright::block::detail
