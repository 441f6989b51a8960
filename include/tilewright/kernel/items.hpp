#pragma once

#include <atomic>

#include "tilewright/kernel/launch_memory.hpp"
#include "tilewright/schedule/one_of.hpp"

// The loop of every launch: workers claim shares and process their items. The last worker to finish
// a piece of a split block combines the pieces.

namespace tilewright::kernel::detail {

/// The items that one worker gets of one job.
class Items {
 public:
  /// Everything is borrowed. The worker has already claimed `share`.
  Items(const Job& job, const schedule::detail::AnySchedule& schedule, const TaskMemory& memory,
        Index share, ShareQueue& queue)
      : job_(job), schedule_(schedule), memory_(memory), share_(share), queue_(queue) {}

  /// Returns the next item, or nothing once the worker has claimed a share that is not this job's.
  std::optional<schedule::WorkItem> next() {
    for (; share_ >= job_.shares.begin && share_ < job_.shares.end();
         share_ = queue_.claim(), position_ = 0) {
      if (auto item = schedule_.item(job_.grid, share_in_job(), position_++)) return item;
    }
    return std::nullopt;
  }

  /// The share that the worker claimed last.
  Index share() const { return share_; }
  Index share_in_job() const { return share_ - job_.shares.begin; }

  std::byte* slots() const { return memory_.shared + job_.slots_offset; }

  /// Counts one piece of a split block as done, and returns whether it was the last. If so, the
  /// other workers' writes to their slots are now visible.
  bool is_last_to_arrive(Range slots) const {
    const std::atomic_ref arrived(job_.arrivals(memory_.counters)[slots.begin]);
    if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < slots.size) return false;
    arrived.store(0, std::memory_order_relaxed);
    return true;
  }

 private:
  const Job& job_;
  const schedule::detail::AnySchedule& schedule_;
  TaskMemory memory_;
  Index share_;
  ShareQueue& queue_;
  Index position_ = 0;
};

/// Does one worker's part in a launch. It calls `kernel(job, items)` whenever the worker claims a
/// share of another job. Unless the launch has only one job, the kernel must consume all its items.
template <std::derived_from<Job> AnyJob, class Kernel>
void run_jobs(std::span<const AnyJob> jobs, const LaunchMemory& layout,
              const schedule::detail::AnySchedule* schedules, int worker, const TaskMemory& memory,
              const Kernel& kernel) {
  ShareQueue queue = layout.queue(worker, memory.counters);
  for (Index share = queue.first(); share != ShareQueue::none;) {
    const AnyJob& job = *std::partition_point(
        jobs.begin(), jobs.end(), [&](const Job& own) { return own.shares.end() <= share; });
    Items items(job, schedules[job.schedule_number], memory, share, queue);
    kernel(job, items);
    share = jobs.size() > 1 ? items.share() : ShareQueue::none;
  }
}

}  // namespace tilewright::kernel::detail
