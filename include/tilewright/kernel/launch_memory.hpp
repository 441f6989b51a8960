#pragma once

#include <span>

#include "tilewright/core/status.hpp"
#include "tilewright/kernel/share_queue.hpp"
#include "tilewright/runtime/workers.hpp"
#include "tilewright/schedule/schedule.hpp"

namespace tilewright::kernel::detail {

using tilewright::detail::TaskMemory;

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
  Index first_arrival = 0;  ///< Each slot has a counter of the pieces that have arrived.
  Index slots_offset = 0;   ///< The common memory follows the slots.

  Index common_offset() const {
    return slots_offset + round_up(outline.shared_slots * slot_bytes, cache_line_bytes);
  }

  Index* arrivals(std::byte* counters) const {
    return reinterpret_cast<Index*>(counters) + first_arrival;
  }
};

/// Divides a launch's workspace: first its counters, then what its workers share, and then each
/// worker's own part. A graph keeps the three apart.
class LaunchMemory {
 public:
  explicit LaunchMemory(int most_workers = 0, Dealing dealing = Dealing::in_turn)
      : most_workers_(most_workers), dealing_(dealing) {}

  /// Gives the job the next shares, and its place in the workspace.
  void add(Job& job) {
    job.shares = {shares_, job.outline.shares};
    job.first_arrival = arrivals_;
    job.slots_offset = shared_bytes_;
    if (job.shares.size == 0) return;
    shares_ += job.shares.size;
    arrivals_ += job.outline.shared_slots;
    shared_bytes_ = job.common_offset() + job.common_bytes;
    worker_bytes_ = std::max(worker_bytes_, job.worker_bytes);
  }

  /// Reserves shared memory for all the jobs, and returns its offset.
  Index reserve(Index bytes) {
    return std::exchange(shared_bytes_, shared_bytes_ + round_up(bytes, cache_line_bytes));
  }

  int workers() const { return static_cast<int>(std::min<Index>(most_workers_, shares_)); }
  Index shares() const { return shares_; }
  Deal deal() const { return {shares_, workers(), dealing_}; }

  Index counter_bytes() const { return arrival_bytes() + ShareQueue::bytes(deal()); }
  Index shared_bytes() const { return shared_bytes_; }
  Index worker_bytes() const { return worker_bytes_; }
  Index bytes() const { return counter_bytes() + shared_bytes_ + workers() * worker_bytes_; }

  /// Returns a worker's parts of a workspace.
  TaskMemory in(std::byte* workspace, int worker) const {
    std::byte* const shared = workspace + counter_bytes();
    return {workspace, shared, shared + shared_bytes_ + worker * worker_bytes_};
  }

  void clear_counters(std::byte* workspace) const {
    std::fill_n(workspace, counter_bytes(), std::byte{});
  }

  /// Returns a worker's queue. Each worker must make its own once in a launch.
  ShareQueue queue(int worker, std::byte* counters) const {
    return {deal(), worker, counters + arrival_bytes()};
  }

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
  Index arrival_bytes() const { return round_up(arrivals_ * bytes_of<Index>, cache_line_bytes); }

  int most_workers_;
  Dealing dealing_;
  Index shares_ = 0;
  Index arrivals_ = 0;
  Index shared_bytes_ = 0;
  Index worker_bytes_ = 0;
};

}  // namespace tilewright::kernel::detail
