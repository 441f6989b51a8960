#pragma once

#include "tilewright/block/panel_ring.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"
#include "tilewright/kernel/launch_memory.hpp"

namespace tilewright::detail {

/// Up to this many elements are prepared sooner by one worker than by several that must then meet.
inline constexpr double elements_worth_sharing = 16384;

/// One product of a launch.
struct GemmJob : kernel::detail::Job {
  kernel::detail::GemmRecipe recipe{};
  Index group = 0;  ///< Which of the caller's products it is.

  /// Whether each worker prepares the operands' copies for itself, after its other memory.
  bool has_own_copies = false;

  GemmJob() = default;
  explicit GemmJob(const kernel::detail::GemmRecipe& planned, Index number = 0)
      : Job{planned.grid,          planned.outline,          planned.schedule_number,
            planned.slot_bytes(1), planned.prepared_bytes(), planned.worker_bytes()},
        recipe(planned),
        group(number) {}

  std::byte* copies(const TaskMemory& memory) const {
    return has_own_copies ? memory.own + recipe.worker_bytes() : memory.shared + common_offset();
  }
};

/// One row of whole blocks over packed weights is dealt in ranges, as the weights were packed.
inline kernel::detail::Dealing dealing_for(const kernel::detail::GemmRecipe& recipe) {
  const bool slices = recipe.chip.empty() && recipe.grid.blocks() == recipe.grid.columns &&
                      recipe.outline.shared_slots == 0 &&
                      recipe.work.b.storage == block::Storage::panels;
  return slices ? kernel::detail::Dealing::in_ranges : kernel::detail::Dealing::in_turn;
}

/// The workspace of a launch of products. Beside what each job needs, it has the ring of panels
/// that some pipelines share between workers.
class GemmMemory : public kernel::detail::LaunchMemory {
  using PanelSlot = block::detail::PanelSlot;

 public:
  /// Lays out the workspace, and gives each job its shares and its offset.
  GemmMemory(std::span<GemmJob> jobs, int most_workers)
      : LaunchMemory(most_workers, jobs.size() == 1 ? dealing_for(jobs[0].recipe)
                                                    : kernel::detail::Dealing::in_turn) {
    if (jobs.size() == 1) privatize_small_copies(jobs.front());
    Index stages = 0;
    for (GemmJob& job : jobs) {
      add(job);
      if (job.shares.size > 0 && !job.has_own_copies)
        shared_elements_ += job.recipe.prepared_elements();
      const block::Blocking& blocking = job.recipe.blocking;
      if (job.shares.size == 0 || blocking.staging != block::Staging::shared_ring) continue;
      stages = std::max(stages, block::detail::panel_count(blocking));
      panel_bytes_ = std::max(panel_bytes_, job.recipe.scratch.panel_bytes());
    }
    ring_slots_ = stages * workers();
    slots_offset_ = reserve(ring_slots_ * bytes_of<PanelSlot>);
    panels_offset_ = reserve(ring_slots_ * panel_bytes_);
  }

  /// How many elements must be prepared in the shared memory, before any worker multiplies.
  double shared_elements() const { return shared_elements_; }

  bool has_ring() const { return ring_slots_ > 0; }

  /// Constructs the ring in the shared memory. It has no slots if no job uses it.
  block::detail::PanelRing make_ring(std::byte* shared) const {
    static_assert(std::is_trivially_destructible_v<PanelSlot>);
    auto* const slots = reinterpret_cast<PanelSlot*>(shared + slots_offset_);
    std::uninitialized_default_construct_n(slots, ring_slots_);
    return {{slots, static_cast<std::size_t>(ring_slots_)}, shared + panels_offset_, panel_bytes_};
  }

 private:
  static void privatize_small_copies(GemmJob& job) {
    if (!job.recipe.chip.empty() || job.recipe.prepared_elements() > elements_worth_sharing) return;
    job.has_own_copies = true;
    job.worker_bytes += round_up(std::exchange(job.common_bytes, 0), cache_line_bytes);
  }

  double shared_elements_ = 0;
  Index ring_slots_ = 0;
  Index panel_bytes_ = 0;
  Index slots_offset_;
  Index panels_offset_;
};

}  // namespace tilewright::detail
