#pragma once

#include <atomic>

#include "tilewright/kernel/launch_memory.hpp"
#include "tilewright/runtime/workers.hpp"
#include "tilewright/schedule/one_of.hpp"

// The loop of every launch: workers claim shares and process their items. The last worker to finish
// a piece of a split block combines the pieces.

namespace tilewright::kernel::detail {

/// Hands out the shares that follow each worker's first.
class ShareQueue {
 public:
  /// Returns a queue that all the workers of a CPU claim from.
  static ShareQueue for_workers(int workers) { return {workers, 1, workers > 1}; }

  /// Returns the private queue of one core of a chip, where share s belongs to core s mod `cores`.
  static ShareQueue in_turn(Index first, Index cores) { return {first + cores, cores, false}; }

  Index claim() {
    if (!is_shared_) return std::exchange(unclaimed_, unclaimed_ + step_);
    return std::atomic_ref(unclaimed_).fetch_add(step_, std::memory_order_relaxed);
  }

 private:
  ShareQueue(Index next, Index step, bool is_shared)
      : is_shared_(is_shared), step_(step), unclaimed_(next) {}

  bool is_shared_;
  Index step_;
  alignas(cache_line_bytes) Index unclaimed_;
};

/// The items that one worker gets of one job.
class Items {
 public:
  /// Everything is borrowed. The worker has already claimed `share`.
  Items(const Job& job, const schedule::detail::AnySchedule& schedule, std::byte* workspace,
        Index share, ShareQueue& queue)
      : job_(job), schedule_(schedule), workspace_(workspace), share_(share), queue_(queue) {}

  /// Returns the next item, or nothing once the worker has claimed a share beyond this job's.
  std::optional<schedule::WorkItem> next() {
    for (; share_ < job_.shares.end(); share_ = queue_.claim(), position_ = 0) {
      if (auto item = schedule_.item(job_.grid, share_in_job(), position_++)) return item;
    }
    return std::nullopt;
  }

  /// The share that the worker claimed last.
  Index share() const { return share_; }
  Index share_in_job() const { return share_ - job_.shares.begin; }

  std::byte* slots() const { return workspace_ + job_.slots_offset(); }

  /// Counts one piece of a split block as done, and returns whether it was the last. If so, the
  /// other workers' writes to their slots are now visible.
  bool is_last_to_arrive(Range slots) const {
    const std::atomic_ref arrived(job_.arrivals(workspace_)[slots.begin]);
    return arrived.fetch_add(1, std::memory_order_acq_rel) + 1 == slots.size;
  }

 private:
  const Job& job_;
  const schedule::detail::AnySchedule& schedule_;
  std::byte* workspace_;
  Index share_;
  ShareQueue& queue_;
  Index position_ = 0;
};

/// Calls `kernel(job, items, scratch, tracer)` on each worker, for each job of which it claims a
/// share. Unless the launch has only one job, the kernel must consume all its items.
template <std::derived_from<Job> AnyJob, class Kernel>
void run_jobs(std::span<const AnyJob> jobs, const LaunchMemory& memory,
              const schedule::detail::AnySchedule* schedules,
              const tilewright::detail::Workers& workers, std::byte* workspace,
              const Kernel& kernel) {
  for (const Job& job : jobs) {
    if (job.shares.size > 0) job.clear_arrivals(workspace);
  }
  ShareQueue queue = ShareQueue::for_workers(memory.workers());
  workers.first(memory.workers())
      .run([=, &memory, &queue](int worker, tilewright::detail::Tracer tracer) {
        Index share = worker;
        for (const AnyJob& job : jobs) {
          if (share >= job.shares.end()) continue;
          Items items(job, schedules[job.schedule_number], workspace, share, queue);
          kernel(job, items, workspace + memory.worker_offset(worker), tracer);
          share = items.share();
        }
      });
}

}  // namespace tilewright::kernel::detail
