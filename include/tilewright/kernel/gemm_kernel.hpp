#pragma once

#include <optional>

#include "tilewright/block/sum_slots.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"
#include "tilewright/kernel/items.hpp"

namespace tilewright::kernel::detail {

using Finished = FunctionRef<void(const Place&)>;

/// One worker's part in one product. It turns its items into tasks for its main loop, and finishes
/// the split blocks of which it does the last piece.
///
/// Unlike a tile program, it claims the next item before it has finished the current one, so that
/// the main loop can prefetch across blocks.
class GemmKernel {
 public:
  /// Everything is borrowed. `batch` gives the axes of the product's batch.
  GemmKernel(const GemmRecipe& recipe, const ArrayLayout& batch, Items& items, std::byte* scratch)
      : recipe_(recipe),
        batch_(batch),
        items_(items),
        shared_slots_(items.slots(), recipe.blocking.block, recipe.work.products),
        own_slots_(scratch + recipe.scratch.bytes(), recipe.blocking.block, recipe.work.products) {}

  template <class MainLoop>
  void run(MainLoop& main_loop, Finished finished) {
    std::array<Turn, 2> turns;  // The current item and the next.
    bool more = advance(turns[0]);
    std::size_t now = 0;
    while (more) {
      const auto& [task, slots] = turns[now];
      main_loop.run(task, [&] {
        more = advance(turns[1 - now]);
        return more ? &turns[1 - now].task : nullptr;
      });
      const bool reduces = slots.size > 0 && items_.is_last_to_arrive(slots);
      if (reduces) main_loop.reduce(task.region.place, shared_slots_, slots);
      if (reduces || task.finishes) finished(task.region.place);
      now = 1 - now;
    }
  }

 private:
  struct Turn {
    block::detail::Task task;
    Range slots;
  };

  [[gnu::noinline]] bool advance(Turn& turn) {
    const std::optional<schedule::WorkItem> item = items_.next();
    if (item) turn = {task_of(*item), item->slots};
    return item.has_value();
  }

  block::detail::Task task_of(const schedule::WorkItem& item) const {
    const auto [rows, columns, depth] = recipe_.extent_of(item);
    const Place place{batch_.batch_index(item.batch), rows, columns};
    block::detail::Task task{{recipe_.blocking.transposed ? place.transposed() : place, depth}};
    if (item.slots.size > 0) {
      task.sums = shared_slots_[item.slot];
      task.finishes = false;
    } else if (item.k_steps.size < recipe_.grid.k_steps) {
      if (recipe_.own_slots() > 0) task.sums = own_slots_[item.slot];
      task.continues = item.k_steps.begin > 0;
      task.finishes = item.k_steps.end() == recipe_.grid.k_steps;
    }
    // The first step depends on the share, and not on who claimed it, so that the bits never vary.
    if (recipe_.blocking.shuffle_k) {
      const Index workers = recipe_.grid.workers;
      task.first_step = items_.share_in_job() % workers * item.k_steps.size / workers;
    }
    return task;
  }

  const GemmRecipe& recipe_;
  const ArrayLayout& batch_;
  Items& items_;
  block::detail::SumSlots shared_slots_;
  block::detail::SumSlots own_slots_;
};

}  // namespace tilewright::kernel::detail
