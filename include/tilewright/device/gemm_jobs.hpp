#pragma once

#include "tilewright/block/panel_ring.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"
#include "tilewright/kernel/launch_memory.hpp"

namespace tilewright::detail {

/// One product of a launch.
struct GemmJob : kernel::detail::Job {
  kernel::detail::GemmRecipe recipe{};
  Index group = 0;  ///< Which of the caller's products it is.

  GemmJob() = default;
  explicit GemmJob(const kernel::detail::GemmRecipe& planned, Index number = 0)
      : Job{planned.grid,          planned.outline,          planned.schedule_number,
            planned.slot_bytes(1), planned.prepared_bytes(), planned.worker_bytes()},
        recipe(planned),
        group(number) {}
};

/// The workspace of a launch of products. Beside what each job needs, it has the ring of panels
/// that some pipelines share between workers.
class GemmMemory : public kernel::detail::LaunchMemory {
  using PanelSlot = block::detail::PanelSlot;

 public:
  /// Lays out the workspace, and gives each job its shares and its offset.
  GemmMemory(std::span<GemmJob> jobs, int most_workers) : LaunchMemory(most_workers) {
    Index stages = 0;
    for (GemmJob& job : jobs) {
      add(job);
      const block::Blocking& blocking = job.recipe.blocking;
      if (job.shares.size == 0 || blocking.staging != block::Staging::shared_ring) continue;
      stages = std::max(stages, block::detail::panel_count(blocking));
      panel_bytes_ = std::max(panel_bytes_, job.recipe.scratch.panel_bytes());
    }
    ring_slots_ = stages * workers();
    slots_offset_ = reserve(ring_slots_ * bytes_of<PanelSlot>);
    panels_offset_ = reserve(ring_slots_ * panel_bytes_);
  }

  /// Constructs the ring in the workspace. It has no slots if no job uses it.
  block::detail::PanelRing make_ring(std::byte* workspace) const {
    static_assert(std::is_trivially_destructible_v<PanelSlot>);
    auto* const slots = reinterpret_cast<PanelSlot*>(workspace + slots_offset_);
    std::uninitialized_default_construct_n(slots, ring_slots_);
    return {
        {slots, static_cast<std::size_t>(ring_slots_)}, workspace + panels_offset_, panel_bytes_};
  }

 private:
  Index ring_slots_ = 0;
  Index panel_bytes_ = 0;
  Index slots_offset_;
  Index panels_offset_;
};

}  // namespace tilewright::detail
