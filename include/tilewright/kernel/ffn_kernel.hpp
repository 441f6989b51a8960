#pragma once

#include "tilewright/kernel/feed_forward_worker.hpp"
#include "tilewright/kernel/shares.hpp"
#include "tilewright/schedule/one_of.hpp"

namespace tilewright::kernel::detail {

/// The FFN's program. To its schedule it is the down product, in blocks that have all the columns.
class FfnKernel {
  using Phase = tilewright::detail::Phase;

 public:
  /// Everything is borrowed.
  FfnKernel(const block::detail::FeedForwardBlocking& size,
            const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid, int workers,
            tilewright::detail::ScratchAllocator& memory)
      : size_(size),
        schedule_(schedule),
        grid_(grid),
        outline_(schedule.outline(grid)),
        own_slots_(std::max<Index>(outline_.own_slots, 1)),
        arrivals_(memory.take<Index>(outline_.shared_slots)),
        slots_(take_results(memory, outline_.shared_slots + workers * own_slots_, size)),
        queue_(workers) {}

  /// Whether an earlier item has begun its sums.
  static bool continues(const schedule::WorkItem& item) {
    return item.slots.size == 0 && item.k_steps.begin > 0;
  }

  /// Call once before any worker starts.
  void prepare() const { std::fill_n(arrivals_, outline_.shared_slots, 0); }

  template <class Target>
  void run(int number, FeedForwardWorker& worker, const AnyOutput& out,
           epilogue::detail::Apply epilogue, tilewright::detail::Tracer tracer) {
    const Range all{0, out.layout().batch_count() * out.rows()};
    Range packed;
    const auto run_item = [&](const schedule::WorkItem& item) {
      const Range tokens = all.part(item.row * size_.rows, size_.rows);
      if (std::exchange(packed, tokens) != tokens)
        worker.pack(tokens.size, [&](Index row) { return tokens.begin + row; });

      const bool split = item.slots.size > 0;
      const bool carried = !split && item.k_steps.size < grid_.k_steps;
      const Index slot =
          split ? item.slot
                : outline_.shared_slots + number * own_slots_ + (carried ? item.slot : 0);
      worker.run(0, size_.columns_of(item.k_steps), sums(slot, {0, tokens.size}), continues(item));
      if (split ? !is_last_to_arrive(arrivals_, item.slots) : item.k_steps.end() < grid_.k_steps)
        return;
      finish<Target>(tokens, split ? item.slots : Range{slot, 1}, out, epilogue, tracer);
    };
    for (Index share = number; share < outline_.shares; share = queue_.claim())
      schedule::for_each_item(schedule_, grid_, share, run_item);
  }

 private:
  RowMajor<f32> sums(Index slot, Range rows) const {
    return slots_[slot][0].slice(rows, {0, size_.output_size});
  }

  /// A few rows at a time, which stay in cache between the sum and the epilogue.
  template <class Target>
  void finish(Range tokens, Range slots, const AnyOutput& out, epilogue::detail::Apply epilogue,
              tilewright::detail::Tracer tracer) const {
    constexpr Index height = 8;
    for (Index first = 0; first < tokens.size; first += height) {
      const Range rows = Range{0, tokens.size}.part(first, height);
      if (slots.size > 1) {
        tracer.enter(Phase::reduce);
        slots_.add_up<Target>(slots, 0, {rows, {0, size_.output_size}}, sums(slots.begin, rows),
                              false);
      }
      tracer.enter(Phase::epilogue);
      epilogue::detail::write_rows(sums(slots.begin, rows), tokens.begin + first, out, epilogue);
    }
  }

  const block::detail::FeedForwardBlocking& size_;
  const schedule::detail::AnySchedule& schedule_;
  const schedule::Grid& grid_;
  schedule::Outline outline_;
  Index own_slots_;
  Index* arrivals_;
  block::detail::SumSlots slots_;  // The shared ones, then each worker's own.
  ShareQueue queue_;
};

}  // namespace tilewright::kernel::detail
