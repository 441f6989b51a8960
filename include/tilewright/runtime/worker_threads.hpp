#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "tilewright/core/compiler.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/executor.hpp"

namespace tilewright::detail {

/// Waits for a condition, by spinning briefly and then sleeping.
class Waiter {
 public:
  /// `ready` must read sequentially consistent atomics that are written before `notify`.
  template <class Ready>
  void wait(const Ready& ready) {
    if (spin(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  /// As `wait`, for the calling thread while helpers finish its work. They learn of an interrupt
  /// only through that thread, so it wakes periodically to poll.
  template <class Ready>
  void wait_for_helpers(const Ready& ready) {
    if (spin(ready)) return;
    for (bool done = false; !done;) {
      static_cast<void>(is_interrupt_requested());
      std::unique_lock lock(mutex_);
      ++sleepers_;
      done = wake_.wait_for(lock, Interrupt::period / 2, ready);
      --sleepers_;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { const std::lock_guard between_its_check_and_its_sleep(mutex_); }
    wake_.notify_all();
  }

 private:
  /// Long enough to bridge the gap between a model's operators.
  static constexpr std::chrono::microseconds spin_time{300};

  /// Yields every few microseconds, in case the thread that it waits for needs this core.
  template <class Ready>
  static bool spin(const Ready& ready) {
    std::chrono::steady_clock::time_point start;
    for (bool first = true;; first = false) {
      for (int poll = 0; poll < 128; ++poll) {
        if (ready()) return true;
        spin_hint();
      }
      const auto now = std::chrono::steady_clock::now();
      if (first) start = now;
      if (now - start > spin_time) return false;
      std::this_thread::yield();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
};

/// A ThreadPool's threads within one process. They help one caller at a time.
class WorkerThreads {
 public:
  explicit WorkerThreads(unsigned generation) : generation_(generation) {}
  WorkerThreads(const WorkerThreads&) = delete;
  WorkerThreads& operator=(const WorkerThreads&) = delete;
  ~WorkerThreads() { stop(); }

  unsigned generation() const { return generation_; }

  /// Runs the tasks on the caller and `helpers` threads. Returns false, with nothing run, if the
  /// threads are busy with another call.
  bool try_run(int helpers, int count, TaskRef task) {
    if (busy_.test_and_set(std::memory_order_acquire)) return false;
    if (helpers != started_) start(helpers);

    FirstException failure;
    const auto guarded = [&failure, task, interrupt = current_interrupt()](int index) {
      const InterruptScope scope(interrupt);
      failure.guard(task, index);
    };
    task_ = guarded;
    unfinished_.store(count - 1, std::memory_order_relaxed);
    unclaimed_ = count - 1;
    work_posted_.notify();

    guarded(0);
    work();  // The caller runs any unclaimed tasks instead of waiting for a helper.
    work_done_.wait_for_helpers([this] { return unfinished_ == 0; });
    busy_.clear(std::memory_order_release);
    failure.rethrow();
    return true;
  }

 private:
  /// Task n belongs to whoever counts `unclaimed_` down from n. Only then is `task_` read, so a
  /// helper that wakes late cannot see a finished call's task.
  void work() {
    for (int index = unclaimed_; index > 0; index = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(index, index - 1)) continue;
      task_(index);
      if (--unfinished_ == 0) work_done_.notify();
    }
  }

  void start(int helpers) {
    stop();
    started_ = helpers;
    try {
      for (int i = 0; i < helpers; ++i) threads_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      return;  // The system has no more threads to give. Those that started do all the work.
    }
  }

  void serve() {
    while (!stopping_) {
      work_posted_.wait([this] { return unclaimed_ > 0 || stopping_; });
      work();
    }
  }

  void stop() {
    stopping_ = true;
    work_posted_.notify();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    stopping_ = false;
  }

  static constexpr auto no_task = [](int) {};

  const unsigned generation_;
  std::atomic_flag busy_;
  int started_ = 0;
  std::vector<std::thread> threads_;
  Waiter work_posted_;
  Waiter work_done_;

  alignas(64) std::atomic<int> unclaimed_{0};
  std::atomic<bool> stopping_{false};
  TaskRef task_{no_task};
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace tilewright::detail
