#pragma once

#include "tilewright/kernel/commit_ring.hpp"
#include "tilewright/kernel/feed_forward_worker.hpp"
#include "tilewright/schedule/expert_rows.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::kernel::detail {

/// What MoE's workers are to do. An item's batch is an expert, and its row a block of its routes.
struct MoeWork {
  const block::detail::FeedForwardBlocking& size;
  const schedule::detail::ExpertRows& rows;
  std::span<const schedule::WorkItem> items;
  Index tokens;
  const AnyArray& weights;  ///< [tokens, choices]
  const std::optional<AnyArray>& down_bias;

  std::span<const schedule::detail::ExpertRows::Route> routes(
      const schedule::WorkItem& item) const {
    return rows.block(item.batch, item.row, size.rows);
  }

  /// Whether its sums begin as the bias, which only one piece of a block counts.
  bool adds_bias(const schedule::WorkItem& item) const {
    return down_bias && item.k_steps.begin == 0;
  }
};

/// MoE's program. A block's tokens are gathered as they are packed, and its results are scattered,
/// with their weights, into each token's sum.
class MoeKernel {
 public:
  /// Everything is borrowed.
  MoeKernel(const MoeWork& work, int workers, tilewright::detail::ScratchAllocator& memory)
      : work_(work),
        sums_(row_major(memory.take<f32>(work.tokens * work.size.output_size), work.tokens,
                        work.size.output_size)),
        slots_(take_results(memory, 2 * workers - 1, work.size)),
        ring_(std::ssize(work.items), 2 * workers - 1, memory.take<bool>(2 * workers - 1)) {}

  /// Each token's, which must be zero when the workers start.
  const RowMajor<f32>& sums() const { return sums_; }

  /// Call once before any worker starts.
  void prepare() const { ring_.prepare(); }

  template <class Target>
  void run(FeedForwardWorker& worker, tilewright::detail::Tracer tracer) {
    const auto compute = [&](Index share, Index slot) {
      const schedule::WorkItem& item = work_.items.data()[share];
      const auto routes = work_.routes(item);
      const RowMajor<f32> own = results(slot, std::ssize(routes));
      const bool biased = work_.adds_bias(item);
      for (Index row = 0; biased && row < own.rows(); ++row)
        tile::InputRow(*work_.down_bias, {}, item.batch)
            .read<Target>({0, own.columns()}, own.address(row, 0));
      worker.pack(own.rows(), [&](Index row) { return routes.data()[row].token; });
      worker.run(item.batch, work_.size.columns_of(item.k_steps), own, biased);
    };
    ring_.run(
        compute, [&](Index share, Index slot) { scatter<Target>(share, slot); }, tracer);
  }

 private:
  RowMajor<f32> results(Index slot, Index rows) const {
    return slots_[slot][0].slice({0, rows}, {0, sums_.columns()});
  }

  template <class Target>
  void scatter(Index share, Index slot) const {
    const auto routes = work_.routes(work_.items.data()[share]);
    const RowMajor<f32> own = results(slot, std::ssize(routes));
    for (Index row = 0; const auto& [token, choice] : routes) {
      const f32 weight = work_.weights.first_at({{}, {token, 1}, {choice, 1}});
      Target::enter([weight, to = sums_.slice_rows({token, 1}), from = own.slice_rows({row++, 1})]()
                        TILEWRIGHT_INLINE {
                          tile::detail::add_multiple<typename Target::Vector>(to, weight, from);
                        });
    }
  }

  const MoeWork& work_;
  RowMajor<f32> sums_;
  block::detail::SumSlots slots_;
  CommitRing ring_;
};

}  // namespace tilewright::kernel::detail
