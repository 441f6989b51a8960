#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/index.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::kernel::detail {

/// Lets workers compute shares in any order, but commits the results one at a time, in the order of
/// the shares. Sums to which several shares add therefore have the same bits in every run.
///
/// Each share is computed into a slot of a ring, and committed by whoever finishes the last one
/// before it, or else by its own worker. Shares are claimed in order, so a worker that waits for a
/// slot waits only for others that are running.
class CommitRing {
 public:
  using Step = FunctionRef<void(Index share, Index slot)>;

  /// `finished` points to one flag for each slot. All must start at 0.
  CommitRing(Index shares, Index slots, Index* finished)
      : shares_(shares), slots_(slots), finished_(finished) {}

  /// Runs one worker's loop. If `compute` throws, the other workers stop too.
  void run(Step compute, Step commit, tilewright::detail::Tracer tracer) {
    try {
      for (Index share = unclaimed_++; share < shares_; share = unclaimed_++) {
        while (committed_.load(std::memory_order_acquire) + slots_ <= share) {
          if (abandoned_) return;
          tracer.enter(tilewright::detail::Phase::wait);
          tilewright::detail::check_interrupt();
          std::this_thread::yield();
        }
        compute(share, share % slots_);
        tracer.enter(tilewright::detail::Phase::reduce);
        finish(share, commit);
      }
    } catch (...) {
      abandoned_ = true;
      throw;
    }
  }

 private:
  /// Marks a share as computed, and commits all that are now due. The lock is released during a
  /// commit, so that no other worker waits for it.
  void finish(Index share, Step commit) {
    std::unique_lock lock(mutex_);
    finished_[share % slots_] = 1;
    if (share != committed_) return;
    for (; finished_[share % slots_] != 0; committed_.store(++share, std::memory_order_release)) {
      lock.unlock();
      commit(share, share % slots_);
      lock.lock();
      finished_[share % slots_] = 0;
    }
  }

  Index shares_;
  Index slots_;
  Index* finished_;
  std::mutex mutex_;
  std::atomic<Index> unclaimed_{0};
  std::atomic<Index> committed_{0};
  std::atomic<bool> abandoned_{false};
};

}  // namespace tilewright::kernel::detail
