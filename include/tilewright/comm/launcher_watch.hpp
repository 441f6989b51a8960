#pragma once

#include <poll.h>
#include <sys/syscall.h>

#include <chrono>

#include "tilewright/comm/segment.hpp"

namespace tilewright::comm::detail {

/// Detects that the launcher has ended. When torchrun or Open MPI's mpirun is killed it cannot end
/// its ranks, which would otherwise run for ever.
class LauncherWatch {
  using Clock = std::chrono::steady_clock;

 public:
  /// It watches nothing if `process` is 0, or if the kernel has no pidfd_open.
  explicit LauncherWatch(pid_t process = 0)
      : process_(process > 0 ? static_cast<int>(syscall(SYS_pidfd_open, process, 0)) : -1) {}

  /// Every collective calls this, so it asks the kernel at most ten times a second.
  bool has_ended() {
    if (!process_.is_open()) return false;
    const Clock::time_point now = Clock::now();
    if (now < due_) return false;
    due_ = now + std::chrono::milliseconds(100);
    pollfd ended{process_.number(), POLLIN, 0};
    return poll(&ended, 1, 0) > 0;
  }

 private:
  Descriptor process_;
  Clock::time_point due_{};
};

}  // namespace tilewright::comm::detail
