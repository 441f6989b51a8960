#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::ops {

/// Says which blocks of a pool hold which sequence. One serves the caches of all a model's layers.
///
/// The caller chooses the sequences' ids. An error leaves every sequence unchanged, and is
/// out_of_memory if the pool is exhausted. It is not thread-safe.
class BlockAllocator {
 public:
  struct Copy {
    Index from;
    Index to;
  };

  struct Growth {
    std::vector<Index> slots;  ///< The new tokens' slots.

    /// If the last block was shared, the sequence has got one of its own. Call `copy_block` on
    /// every cache before writing the new tokens.
    std::optional<Copy> copy;
  };

  static Result<BlockAllocator> make(Index num_blocks, Index block_size);

  Result<Growth> add(Index sequence, Index tokens);
  Result<Growth> extend(Index sequence, Index tokens);

  /// Starts `child` as the first `tokens` of `parent`, by default all. They share those blocks.
  Status fork(Index parent, Index child, std::optional<Index> tokens = std::nullopt);

  Status free(Index sequence);

  Index block_size() const { return block_size_; }
  Index free_blocks() const { return std::ssize(free_) + num_blocks_ - std::ssize(holders_); }
  bool contains(Index sequence) const { return sequences_.contains(sequence); }
  Result<Index> length(Index sequence) const;

  /// Returns the sequence's row of a block table, valid until the sequence changes.
  Result<std::span<const Index>> blocks(Index sequence) const;

 private:
  struct Sequence {
    std::vector<Index> blocks;
    Index length = 0;
  };

  BlockAllocator(Index num_blocks, Index block_size)
      : num_blocks_(num_blocks), block_size_(block_size) {}

  Status check_known(Index sequence) const;
  Status check_new(Index sequence) const;
  Result<Growth> grow(Index name, Sequence& sequence, Index tokens);
  void list_as_free(Index count);
  Index take_block();

  Index num_blocks_;
  Index block_size_;

  // These list only the blocks that have been needed, so a large pool costs nothing up front.
  std::vector<Index> holders_;  // The number of sequences that hold each block.
  std::vector<Index> free_;     // The last is taken first.
  std::unordered_map<Index, Sequence> sequences_;
};

}  // namespace tilewright::ops
