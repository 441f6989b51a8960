#pragma once

#include <optional>

#include "tilewright/block/sum_slots.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"
#include "tilewright/kernel/shares.hpp"

namespace tilewright::kernel::detail {

using Finished = FunctionRef<void(const Place&)>;

/// One worker's program for one product: it turns the schedule's items into its main loop's tasks,
/// and finishes the blocks of which it does the last piece.
class GemmKernel {
 public:
  /// `shares` are this product's numbers in the queue, and `batch` gives its batch's axes. `shared`
  /// has `recipe.shared_bytes()`, as `prepare` left them.
  GemmKernel(const GemmRecipe& recipe, const schedule::detail::AnySchedule& schedule, Range shares,
             const ArrayLayout& batch, std::byte* shared, std::byte* scratch)
      : recipe_(recipe),
        schedule_(schedule),
        shares_(shares),
        batch_(batch),
        arrivals_(reinterpret_cast<Index*>(shared)),
        shared_slots_(shared + recipe.arrival_bytes(), recipe.blocking.block, recipe.work.products),
        own_slots_(scratch + recipe.scratch.bytes(), recipe.blocking.block, recipe.work.products) {}

  /// Call once before any worker starts.
  static void prepare(const GemmRecipe& recipe, std::byte* shared) {
    std::fill_n(reinterpret_cast<Index*>(shared), recipe.outline.shared_slots, 0);
  }

  /// Does `share`, and further ones from `queue` while they are this product's. Returns the first
  /// that is not.
  template <class MainLoop, class Queue>
  Index run(MainLoop& main_loop, Index share, Queue& queue, Finished finished) {
    share_ = share;
    std::array<Turn, 2> turns;  // This one and the next.
    bool more = advance(queue, turns[0]);
    std::size_t now = 0;
    while (more) {
      const auto& [task, slots] = turns[now];
      main_loop.run(task, [&] {
        more = advance(queue, turns[1 - now]);
        return more ? &turns[1 - now].task : nullptr;
      });
      const bool reduces = slots.size > 0 && is_last_to_arrive(arrivals_, slots);
      if (reduces) main_loop.reduce(task.region.place, shared_slots_, slots);
      if (reduces || task.finishes) finished(task.region.place);
      now = 1 - now;
    }
    return share_;
  }

 private:
  struct Turn {
    block::detail::Task task;
    Range slots;
  };

  bool advance(auto& queue, Turn& turn) {
    for (; share_ < shares_.end(); share_ = queue.claim(), position_ = 0) {
      if (const auto item = schedule_.item(recipe_.grid, share_ - shares_.begin, position_++)) {
        turn = {task_of(*item), item->slots};
        return true;
      }
    }
    return false;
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
    // By share, and not by who claimed it, so that the bits are the same every time.
    if (recipe_.blocking.shuffle_k) {
      const Index workers = recipe_.grid.workers;
      task.first_step = (share_ - shares_.begin) % workers * item.k_steps.size / workers;
    }
    return task;
  }

  const GemmRecipe& recipe_;
  const schedule::detail::AnySchedule& schedule_;
  Range shares_;
  const ArrayLayout& batch_;
  Index* arrivals_;
  block::detail::SumSlots shared_slots_;
  block::detail::SumSlots own_slots_;
  Index share_ = 0;
  Index position_ = 0;
};

}  // namespace tilewright::kernel::detail
