#pragma once

#include "tilewright/block/feed_forward_loop.hpp"
#include "tilewright/block/sum_slots.hpp"

namespace tilewright::kernel::detail {

/// One worker's feed-forward loop, with its weights and its input. The kernels of FFN and MoE say
/// which tokens it takes, and where the sums go.
class FeedForwardWorker {
 public:
  /// Packs the tokens of a block: `token(row)` is the row of x that each is.
  virtual void pack(Index rows, FunctionRef<Index(Index)> token) = 0;

  /// As `FeedForwardLoop::run`.
  virtual void run(Index expert, Range inner, const RowMajor<f32>& sums, bool adds) = 0;

 protected:
  ~FeedForwardWorker() = default;
};

/// Room for the results of some blocks.
inline block::detail::SumSlots take_results(tilewright::detail::ScratchAllocator& memory,
                                            Index slots,
                                            const block::detail::FeedForwardBlocking& size) {
  const GemmShape shape{size.rows,
                        (ceil_div(size.output_size, tile::panel_width) | 1) * tile::panel_width};
  return {memory.take<std::byte>(block::detail::SumSlots::bytes(slots, shape, 1)), shape, 1};
}

}  // namespace tilewright::kernel::detail
