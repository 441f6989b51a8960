#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "tilewright/core/index.hpp"

// How a host such as Python stops a call that is under way.
//
// The host installs an Interrupt on the calling thread, and executors pass it to their worker
// threads. Every long loop calls `poll_interrupt`, which never throws without an Interrupt.

namespace tilewright::detail {

/// Unwinds each worker of a call that has been stopped. The host catches it.
struct Interrupted {};

/// Records whether one call has been asked to stop. Construct it on the calling thread.
class Interrupt {
  using Clock = std::chrono::steady_clock;

 public:
  /// The time between queries of the host. One may take milliseconds, as Python takes its lock.
  static constexpr std::chrono::milliseconds period{100};

  /// `ask_host` is called only on the calling thread, once in each `period` of a long call, until
  /// it returns true. It may call operators itself.
  explicit Interrupt(bool (*ask_host)()) : ask_host_(ask_host) {}

  bool was_requested() const { return requested_.load(std::memory_order_relaxed); }

  /// Like `was_requested`, but the calling thread first asks the host if a query is due.
  bool is_requested() {
    if (was_requested() || std::this_thread::get_id() != caller_) return was_requested();
    const Clock::time_point now = Clock::now();
    if (!due_) due_ = now + period;
    if (now < *due_) return false;
    due_ = Clock::time_point::max();
    requested_.store(ask_host_(), std::memory_order_relaxed);
    due_ = Clock::now() + period;
    return was_requested();
  }

 private:
  bool (*ask_host_)();
  std::thread::id caller_ = std::this_thread::get_id();
  std::optional<Clock::time_point> due_;  // Set lazily, so short calls never read the clock.
  std::atomic<bool> requested_{false};
};

struct ThreadInterrupt {
  Interrupt* in_force = nullptr;
  Index work_until_check = 0;
};

inline constinit thread_local ThreadInterrupt thread_interrupt;

/// Returns this thread's Interrupt, or null if its call cannot be stopped.
inline Interrupt* current_interrupt() { return thread_interrupt.in_force; }

/// Installs an Interrupt, which may be null, on this thread until the scope ends.
class InterruptScope {
 public:
  explicit InterruptScope(Interrupt* interrupt)
      : in_force_(thread_interrupt.in_force), outer_(std::exchange(in_force_, interrupt)) {}
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope() { in_force_ = outer_; }

 private:
  Interrupt*& in_force_;
  Interrupt* outer_;
};

/// Polls without throwing, for a waiting thread that must not leave by an exception.
inline bool is_interrupt_requested() {
  Interrupt* const interrupt = current_interrupt();
  return interrupt != nullptr && interrupt->is_requested();
}

[[gnu::cold, gnu::noinline]] inline void check_interrupt() {
  thread_interrupt.work_until_check = Index{1} << 23;
  if (is_interrupt_requested()) throw Interrupted{};
}

/// Throws Interrupted if this thread's call is to stop. `work` is about how many multiply-adds or
/// bytes the loop has dealt with since it last polled, so that most polls are one subtraction.
///
/// The host's code may run here, so the caller must hold no lock and no matrix unit state.
inline void poll_interrupt(Index work = 0) {
  constexpr Index least_work = 4096;
  if ((thread_interrupt.work_until_check -= work + least_work) < 0) [[unlikely]]
    check_interrupt();
}

}  // namespace tilewright::detail
