#pragma once

#include "tilewright/aicore/kernel/product.hpp"
#include "tilewright/aicore/tile/multiply.hpp"
#include "tilewright/kernel/gemm_kernel.hpp"

namespace tilewright::aicore::detail {

/// One of GemmKernel's tasks, in a chip's terms.
struct Task {
  const PlacedProduct* placed;
  Place place;  ///< In the output.
  Tile a;
  Tile b;
  Index first_step;

  std::optional<Tile> slot;  ///< Where its sums go, if not to the output.
  bool shared;               ///< Whether other cores have pieces of its block too.
  bool continues;
  bool finishes;

  bool is_whole() const { return !continues && finishes; }
};

/// Cuts the blocks of the last wave into as many parts as the cores can take at once, and deals
/// those out instead. It does nothing to a schedule that splits blocks along K.
inline void split_tail(std::span<std::vector<Task>> cores) {
  std::size_t waves = 0;
  for (const std::vector<Task>& tasks : cores) {
    if (!std::ranges::all_of(tasks, &Task::is_whole)) return;
    waves = std::max(waves, tasks.size());
  }
  std::vector<Task> tail;
  for (std::vector<Task>& tasks : cores) {
    if (waves == 0 || tasks.size() < waves) continue;
    tail.push_back(tasks.back());
    tasks.pop_back();
  }
  auto core = cores.begin();
  for (const Task& whole : tail) {
    // Square parts load the least.
    const Index parts = std::ssize(cores) / std::ssize(tail);
    const auto down = static_cast<Index>(std::sqrt(real(parts)));
    const Range all_rows{0, whole.a.rows()};
    const Range all_columns{0, whole.b.columns()};
    const Index height = round_up(ceil_div(all_rows.size, down), line_bytes);
    const Index width = round_up(ceil_div(all_columns.size, parts / down), line_bytes);
    for (Index row = 0; row < all_rows.size; row += height) {
      for (Index column = 0; column < all_columns.size; column += width) {
        Task& part = core++->emplace_back(whole);
        part.place.rows = whole.place.rows.part(row, height);
        part.place.columns = whole.place.columns.part(column, width);
        part.a = whole.a.slice(all_rows.part(row, height), {0, whole.a.columns()});
        part.b = whole.b.slice({0, whole.b.rows()}, all_columns.part(column, width));
      }
    }
  }
}

/// A block that is split between cores, and the slots of its pieces.
struct Reduction {
  const PlacedProduct* placed;
  Place place;
  std::vector<Tile> slots;
};

/// Collects tasks for GemmKernel in place of a CPU's main loop. A chip's loop looks ahead, so it
/// needs all of a core's tasks at once.
class TaskList {
 public:
  /// A worker's own slots begin at `own_memory`, after all shared ones.
  TaskList(Program& program, const PlacedProduct& placed, const std::byte* own_memory,
           std::vector<Task>& tasks, std::vector<Reduction>& reductions)
      : program_(program),
        placed_(placed),
        own_memory_(own_memory),
        tasks_(tasks),
        reductions_(reductions) {}

  void run(const block::detail::Task& task, FunctionRef<const block::detail::Task*()> claim_next) {
    block::detail::Region region = task.region;
    region.depth = intersection(region.depth, {0, placed_.product->a.columns()});
    const f32* const sums = task.sums ? task.sums->front().data() : nullptr;
    tasks_.push_back({&placed_, in_output(region.place), placed_.a.at(region.a_place()),
                      placed_.b.at(region.b_place()), task.first_step,
                      task.sums ? std::optional(slot(*task.sums, region.place)) : std::nullopt,
                      sums != nullptr && reinterpret_cast<const std::byte*>(sums) < own_memory_,
                      task.continues, task.finishes});
    claim_next();
  }

  void reduce(const Place& place, const block::detail::SumSlots& sums, Range slots) {
    Reduction reduction{&placed_, in_output(place), {}};
    for (Index number = slots.begin; number < slots.end(); ++number)
      reduction.slots.push_back(slot(sums[number], place));
    reductions_.push_back(std::move(reduction));
  }

 private:
  Place in_output(const Place& place) const { return placed_.product->origin.moved(place); }

  Tile slot(const block::detail::Sums& sums, const Place& place) {
    const AnyOutput array(sums.front().data(), sum_type(placed_.a.first.dtype),
                          sums.front().layout());
    return program_.workspace("a slot of partial sums", array)
        .at({{}, {0, place.rows.size}, {0, place.columns.size}});
  }

  Program& program_;
  const PlacedProduct& placed_;
  const std::byte* own_memory_;
  std::vector<Task>& tasks_;
  std::vector<Reduction>& reductions_;
};

}  // namespace tilewright::aicore::detail
