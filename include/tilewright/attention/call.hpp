#pragma once

#include "tilewright/attention/scorer.hpp"
#include "tilewright/attention/selection.hpp"
#include "tilewright/attention/sequence.hpp"
#include "tilewright/core/scaled_array.hpp"

namespace tilewright::attention::detail {

/// One call's arguments, once they have been checked. Each array has a matrix for each head, and a
/// row for each token.
struct Call {
  AnyArray queries;
  ScaledArray keys;
  ScaledArray values;
  f32 scale;
  AnyOutput out;
  std::optional<AnyOutput> lse;
  std::optional<AnyArray> sinks;
  Align align;
  Window window;
  std::span<const Sequence> sequences;
  std::optional<Selection> selection;

  Index heads() const { return out.layout().extent(2); }

  /// Query heads that keep different keys cannot share a product, so each then counts as a key
  /// head.
  Index key_heads() const {
    return selection && selection->heads() == heads() ? heads() : keys.values.layout().extent(2);
  }

  /// Returns the head of the arrays that a key head reads.
  Index stored_head(Index key_head) const {
    return key_head * keys.values.layout().extent(2) / key_heads();
  }

  /// How many query heads share a key head. They are rows of one product, token by token.
  Index group() const { return heads() / std::max<Index>(key_heads(), 1); }

  /// Returns the number of rows of that product, for one sequence.
  Index rows_of(Index sequence) const { return sequences.data()[sequence].queries.size * group(); }

  /// Row `number` of that product, for one key head.
  QueryRow row(Index sequence, Index key_head, Index number, const Scorer& scorer) const {
    return query(sequence, key_head * group() + number % group(), number / group(), scorer);
  }

  QueryRow query(Index sequence_number, Index head, Index index, const Scorer& scorer) const {
    const Sequence& sequence = sequences.data()[sequence_number];
    Query own{sequence_number, head, index, sequence.position(index, align), sequence.batch};
    own.batch[0] = head;
    return {own, scorer.keys(own, window.keys(own.position, sequence.keys.size))};
  }
};

/// The sizes of attention's blocks and tiles.
struct Blocking {
  Index rows = 1;   ///< Queries in a block, for each of its key heads.
  Index heads = 1;  ///< Key heads in a block. They take turns at each tile.
  Index keys = 1;   ///< Keys in a tile: a multiple of 16.

  /// A block's queries meet a tile in strips of this many, so that their scores stay in L1.
  Index strip_rows = 1;

  bool batch_invariant = false;

  /// In batch-invariant mode, keys are taken in segments of this many tiles. Each has its own
  /// softmax, and those are merged in order, so the bits do not depend on which workers take them.
  Index segment_tiles() const { return batch_invariant ? ceil_div(512, keys) : 0; }
};

}  // namespace tilewright::attention::detail
