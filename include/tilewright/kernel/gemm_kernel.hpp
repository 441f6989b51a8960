#pragma once

#include <atomic>
#include <optional>

#include "tilewright/block/inputs.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::kernel::detail {

inline schedule::Grid grid_of(GemmShape shape, Index batches, GemmShape block) {
  return {batches, ceil_div(shape.m, block.m), ceil_div(shape.n, block.n),
          std::max<Index>(1, ceil_div(shape.k, block.k))};
}

/// The program of a GEMM's workers: each takes items from the schedule until none is left, and
/// hands them to its own main loop. One object serves all the workers of one run.
template <schedule::Schedule Schedule>
class GemmKernel {
 public:
  /// `output` gives the batch's axes.
  GemmKernel(const Schedule& schedule, GemmShape shape, const ArrayLayout& output, GemmShape block,
             int workers)
      : schedule_(schedule),
        output_(output),
        shape_(shape),
        block_(block),
        grid_(grid_of(shape, output.batch_count(), block)),
        size_(schedule.size(grid_)),
        shared_(workers > 1),
        unclaimed_(workers) {}

  /// Call once for each worker, at any time, on any thread.
  template <class MainLoop>
  void run(int worker, MainLoop main_loop) {
    std::optional<block::detail::Region> next = region(worker);
    while (next) {
      const block::detail::Region current = *next;
      main_loop.run(
          current, [&]() -> const auto& { return next = region(claim()); });
    }
  }

 private:
  Index claim() {
    if (!shared_) return unclaimed_++;
    return std::atomic_ref(unclaimed_).fetch_add(1, std::memory_order_relaxed);
  }

  std::optional<block::detail::Region> region(Index number) const {
    if (number >= size_) return std::nullopt;
    const schedule::WorkItem item = schedule_.item(grid_, number);
    return block::detail::Region{
        {output_.batch_index(item.batch), Range{0, shape_.m}.part(item.row * block_.m, block_.m),
         Range{0, shape_.n}.part(item.column * block_.n, block_.n)},
        Range{0, shape_.k}.part(item.k_steps.begin * block_.k, item.k_steps.size * block_.k)};
  }

  const Schedule& schedule_;
  const ArrayLayout& output_;
  GemmShape shape_;
  GemmShape block_;
  schedule::Grid grid_;
  Index size_;
  bool shared_;
  alignas(64) Index unclaimed_;
};

}  // namespace tilewright::kernel::detail
