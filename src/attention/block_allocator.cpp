#include "tilewright/ops/block_allocator.hpp"

#include <algorithm>

#include "tilewright/runtime/allocation.hpp"

// A call allocates what it needs before it changes any blocks, so a failure changes nothing.

namespace tilewright::ops {

using tilewright::detail::catching_allocation;
using tilewright::detail::nth;

Result<BlockAllocator> BlockAllocator::make(Index num_blocks, Index block_size) {
  constexpr Index most = Index{1} << 30;
  if (std::min(num_blocks, block_size) < 1 || std::max(num_blocks, block_size) > most) {
    return invalid_value("num_blocks is ", num_blocks, " and block_size is ", block_size,
                         "; each must be from 1 to ", most);
  }
  return BlockAllocator(num_blocks, block_size);
}

Result<BlockAllocator::Growth> BlockAllocator::add(Index sequence, Index tokens) {
  TILEWRIGHT_TRY(check_new(sequence));
  Result<Growth> growth =
      catching_allocation([&] { return grow(sequence, sequences_[sequence], tokens); });
  if (!growth.ok()) sequences_.erase(sequence);
  return growth;
}

Result<BlockAllocator::Growth> BlockAllocator::extend(Index sequence, Index tokens) {
  TILEWRIGHT_TRY(check_known(sequence));
  return catching_allocation([&] { return grow(sequence, sequences_.at(sequence), tokens); });
}

Status BlockAllocator::fork(Index parent, Index child, std::optional<Index> tokens) {
  TILEWRIGHT_TRY(check_known(parent));
  TILEWRIGHT_TRY(check_new(child));
  const Sequence& source = sequences_.at(parent);
  const Index length = tokens.value_or(source.length);
  if (length < 0 || length > source.length) {
    return invalid_value("tokens is ", length, "; it must be from 0 to ", source.length,
                         ", the length of sequence ", parent);
  }
  return catching_allocation([&] {
    const auto first = source.blocks.begin();
    const auto added =
        sequences_.emplace(child, Sequence{{first, first + ceil_div(length, block_size_)}, length});
    for (const Index block : added.first->second.blocks) ++nth(holders_, block);
    return Status();
  });
}

Status BlockAllocator::free(Index sequence) {
  TILEWRIGHT_TRY(check_known(sequence));
  const std::vector<Index>& own = sequences_.at(sequence).blocks;
  std::for_each(own.rbegin(), own.rend(), [&](Index block) {
    if (--nth(holders_, block) == 0) free_.push_back(block);
  });
  sequences_.erase(sequence);
  return {};
}

Result<Index> BlockAllocator::length(Index sequence) const {
  TILEWRIGHT_TRY(check_known(sequence));
  return sequences_.at(sequence).length;
}

Result<std::span<const Index>> BlockAllocator::blocks(Index sequence) const {
  TILEWRIGHT_TRY(check_known(sequence));
  return std::span(sequences_.at(sequence).blocks);
}

Status BlockAllocator::check_known(Index sequence) const {
  return contains(sequence)
             ? Status()
             : invalid_value("there is no sequence ", sequence, "; it must be added first");
}

Status BlockAllocator::check_new(Index sequence) const {
  return contains(sequence)
             ? invalid_value("there is a sequence ", sequence, " already; it must be freed first")
             : Status();
}

Result<BlockAllocator::Growth> BlockAllocator::grow(Index name, Sequence& sequence, Index tokens) {
  if (tokens < 0) return invalid_value("tokens is ", tokens, "; it must be at least 0");
  std::vector<Index>& own = sequence.blocks;
  const Index room = std::ssize(own) * block_size_ - sequence.length;
  const bool copies = tokens > 0 && room > 0 && nth(holders_, own.back()) > 1;
  const Index more = tokens > room ? (tokens - room - 1) / block_size_ + 1 : 0;
  if (more > free_blocks() - (copies ? 1 : 0)) {
    return Status(StatusCode::out_of_memory, "the pool is exhausted: it has ", free_blocks(),
                  " free blocks of ", block_size_, ", which are too few for ", tokens,
                  " more tokens of sequence ", name);
  }

  Growth growth{std::vector<Index>(static_cast<std::size_t>(tokens)), std::nullopt};
  list_as_free(more + (copies ? 1 : 0));
  const Index had = std::ssize(own);
  own.resize(static_cast<std::size_t>(had + more));
  if (copies) {
    Index& last = nth(own, had - 1);
    --nth(holders_, last);
    growth.copy = {last, take_block()};
    last = growth.copy->to;
  }
  std::generate(own.begin() + had, own.end(), [&] { return take_block(); });
  for (Index& slot : growth.slots) {
    slot = nth(own, sequence.length / block_size_) * block_size_ + sequence.length % block_size_;
    ++sequence.length;
  }
  return growth;
}

/// Adds blocks that have never been used to the free list, until it has `count`.
void BlockAllocator::list_as_free(Index count) {
  if (count <= std::ssize(free_)) return;
  const std::size_t unused = static_cast<std::size_t>(count) - free_.size();
  const std::size_t listed = holders_.size() + unused;
  if (free_.capacity() < listed) free_.reserve(2 * listed);  // Freeing must not allocate.
  holders_.resize(listed);
  free_.insert(free_.begin(), unused, 0);
  for (std::size_t i = 0; i < unused; ++i) free_[i] = static_cast<Index>(listed - 1 - i);
}

Index BlockAllocator::take_block() {
  const Index block = free_.back();
  free_.pop_back();
  nth(holders_, block) = 1;
  return block;
}

}  // namespace tilewright::ops
