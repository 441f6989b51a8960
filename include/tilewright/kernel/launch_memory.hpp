#pragma once

#include <span>

#include "tilewright/core/status.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::kernel::detail {

/// One grid of blocks in a launch, with its schedule and the memory that it needs. A launch has one
/// job, unless it is of grouped products.
struct Job {
  schedule::Grid grid{};
  schedule::Outline outline{};
  int schedule_number = 0;  ///< A position in the launch's list of schedules.

  Index slot_bytes = 0;    ///< The size of the partial result of one piece of a split block.
  Index common_bytes = 0;  ///< The size of whatever else its workers share.
  Index worker_bytes = 0;  ///< The size of each worker's own memory, in whole cache lines.

  // LaunchMemory::add fills these in.
  Range shares{};
  Index offset = 0;

  // The job's part of the workspace holds an arrival counter for each slot, then the slots, and
  // then the common memory.
  Index slots_offset() const { return offset + whole_lines(bytes_of<Index>); }
  Index common_offset() const { return slots_offset() + whole_lines(slot_bytes); }

  Index* arrivals(std::byte* workspace) const {
    return reinterpret_cast<Index*>(workspace + offset);
  }

  /// Zeroes the arrival counters. Call it before any worker starts.
  void clear_arrivals(std::byte* workspace) const {
    std::fill_n(arrivals(workspace), outline.shared_slots, 0);
  }

 private:
  Index whole_lines(Index bytes_per_slot) const {
    return round_up(outline.shared_slots * bytes_per_slot, cache_line_bytes);
  }
};

/// Divides a launch's workspace: first what each job's workers share, then what all the jobs share,
/// and then each worker's own part.
class LaunchMemory {
 public:
  explicit LaunchMemory(int most_workers = 0) : most_workers_(most_workers) {}

  /// Gives the job the next shares, and its place in the workspace.
  void add(Job& job) {
    job.shares = {shares_, job.outline.shares};
    job.offset = shared_bytes_;
    if (job.shares.size == 0) return;
    shares_ += job.shares.size;
    shared_bytes_ = job.common_offset() + job.common_bytes;
    worker_bytes_ = std::max(worker_bytes_, job.worker_bytes);
  }

  /// Reserves memory for all the jobs, and returns its offset.
  Index reserve(Index bytes) {
    return std::exchange(shared_bytes_, shared_bytes_ + round_up(bytes, cache_line_bytes));
  }

  int workers() const { return static_cast<int>(std::min<Index>(most_workers_, shares_)); }
  Index shares() const { return shares_; }
  Index worker_offset(int worker) const { return shared_bytes_ + worker * worker_bytes_; }
  Index bytes() const { return worker_offset(workers()); }

  /// Checks a workspace that the caller gives. A null one stands for the calling thread's own.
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

 private:
  int most_workers_;
  Index shares_ = 0;
  Index shared_bytes_ = 0;
  Index worker_bytes_ = 0;
};

}  // namespace tilewright::kernel::detail
