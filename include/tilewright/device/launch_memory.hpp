#pragma once

#include <span>

#include "tilewright/block/panel_ring.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"

namespace tilewright::detail {

/// One product of a launch.
struct Job {
  kernel::detail::GemmRecipe recipe;
  Index group = 0;  ///< Which of the caller's products it is.

  // LaunchMemory fills these in.
  Range shares{};
  Index offset = 0;
};

/// Divides a launch's workspace: what each job's workers share, the ring, then each worker's own.
class LaunchMemory {
 public:
  /// Also gives each job its shares and its place.
  LaunchMemory(std::span<Job> jobs, int most_workers) {
    Index stages = 0;
    for (Job& job : jobs) {
      const kernel::detail::GemmRecipe& recipe = job.recipe;
      job.shares = {shares_, recipe.outline.shares};
      job.offset = jobs_bytes_;
      if (job.shares.size == 0) continue;
      shares_ += job.shares.size;
      jobs_bytes_ += recipe.shared_bytes();
      worker_bytes_ = std::max(worker_bytes_, recipe.worker_bytes());
      if (recipe.blocking.staging == block::Staging::shared_ring) {
        stages = std::max(stages, block::detail::panel_count(recipe.blocking));
        panel_bytes_ = std::max(panel_bytes_, recipe.scratch.panel_bytes());
      }
    }
    workers_ = static_cast<int>(std::min<Index>(most_workers, shares_));
    ring_slots_ = stages * workers_;
  }

  int workers() const { return workers_; }
  Index shares() const { return shares_; }
  Index bytes() const { return worker_offset(workers_); }

  Index worker_offset(int worker) const {
    return panels_offset() + ring_slots_ * panel_bytes_ + worker * worker_bytes_;
  }

  /// Whether the caller's own will do. A null one stands for the calling thread's.
  Status check(std::span<std::byte> workspace) const {
    if (workspace.data() == nullptr) return {};
    if (std::ssize(workspace) < bytes()) {
      return invalid_value("the workspace has ", workspace.size(), " bytes; it must have ",
                           bytes());
    }
    if (reinterpret_cast<std::uintptr_t>(workspace.data()) % cache_line_bytes != 0) {
      return invalid_value("the workspace is not aligned; it must begin at a multiple of ",
                           cache_line_bytes, " bytes");
    }
    return {};
  }

  /// Starts the ring's life in `memory`. It has no slots if no job uses it.
  block::detail::PanelRing make_ring(std::byte* memory) const {
    using block::detail::PanelSlot;
    static_assert(std::is_trivially_destructible_v<PanelSlot>);
    auto* const slots = reinterpret_cast<PanelSlot*>(memory + jobs_bytes_);
    std::uninitialized_default_construct_n(slots, ring_slots_);
    return {{slots, static_cast<std::size_t>(ring_slots_)}, memory + panels_offset(), panel_bytes_};
  }

 private:
  Index panels_offset() const {
    return jobs_bytes_ +
           round_up(ring_slots_ * bytes_of<block::detail::PanelSlot>, cache_line_bytes);
  }

  int workers_ = 0;
  Index shares_ = 0;
  Index jobs_bytes_ = 0;
  Index ring_slots_ = 0;
  Index panel_bytes_ = 0;
  Index worker_bytes_ = 0;
};

}  // namespace tilewright::detail
