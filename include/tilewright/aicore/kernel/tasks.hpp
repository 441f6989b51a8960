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
    return program_.global("a slot of partial sums", array)
        .at({{}, {0, place.rows.size}, {0, place.columns.size}});
  }

  Program& program_;
  const PlacedProduct& placed_;
  const std::byte* own_memory_;
  std::vector<Task>& tasks_;
  std::vector<Reduction>& reductions_;
};

}  // namespace tilewright::aicore::detail
