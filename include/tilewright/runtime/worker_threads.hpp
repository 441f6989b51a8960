#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "tilewright/core/compiler.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/executor.hpp"
#include "tilewright/runtime/topology.hpp"

namespace tilewright::detail {

/// Spins until `ready`, or else returns false after a time that bridges the gap between a model's
/// operators. It yields every few microseconds, in case the awaited thread needs this core.
template <class Ready>
bool spin_until(const Ready& ready) {
  constexpr std::chrono::microseconds spin_time{300};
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

/// Where helpers wait for work. They sleep on an atomic, and so wake without queueing for a lock.
class WorkPosted {
 public:
  /// `ready` must read sequentially consistent atomics that are written before `notify`.
  template <class Ready>
  void wait(const Ready& ready) {
    if (spin_until(ready)) return;
    ++sleepers_;
    for (int seen = wakes_; !ready(); seen = wakes_) wakes_.wait(seen);
    --sleepers_;
  }

  /// It may follow stores that are only releases.
  void notify() {
    if (sleepers_.fetch_add(0) == 0) return;
    ++wakes_;
    wakes_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::atomic<int> wakes_{0};
};

/// Where the calling thread waits while helpers finish its work. They learn of an interrupt only
/// through that thread, so it wakes periodically to poll.
class WorkDone {
 public:
  /// `ready` must read sequentially consistent atomics that are written before `notify`.
  template <class Ready>
  void wait(const Ready& ready) {
    if (spin_until(ready)) return;
    for (bool done = false; !done;) {
      static_cast<void>(is_interrupt_requested());
      std::unique_lock lock(mutex_);
      is_asleep_ = true;
      done = wake_.wait_for(lock, Interrupt::period / 2, ready);
      is_asleep_ = false;
    }
  }

  void notify() {
    if (!is_asleep_) return;
    { const std::lock_guard between_its_check_and_its_sleep(mutex_); }
    wake_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> is_asleep_{false};
};

/// A ThreadPool's threads within one process. They help one caller at a time. Each has a mailbox
/// of its own, so no counter is shared by all, and the same task always goes to the same thread.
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
    const Index threads = std::ssize(threads_) + 1;
    const auto helping = std::span(mailboxes_).first(threads_.size());
    for (Index thread = 1; Mailbox & mailbox : helping)
      mailbox.post(tasks_of(thread++, threads, count), guarded);
    work_posted_.notify();

    for (int index = 0; index < tasks_of(0, threads, count).size; ++index) guarded(index);
    // The caller runs any unclaimed tasks instead of waiting for a helper.
    for (Mailbox& mailbox : helping) work(mailbox);
    for (Mailbox& mailbox : helping) work_done_.wait([&] { return mailbox.unfinished == 0; });
    busy_.clear(std::memory_order_release);
    failure.rethrow();
    return true;
  }

 private:
  static constexpr auto no_task = [](int) {};

  struct alignas(cache_line_bytes) Mailbox {
    std::atomic<int> unclaimed{0};
    std::atomic<int> unfinished{0};
    int end = 0;
    TaskRef task{no_task};

    void post(Range tasks, TaskRef function) {
      if (tasks.size == 0) return;
      end = static_cast<int>(tasks.end());
      task = function;
      unfinished.store(static_cast<int>(tasks.size), std::memory_order_relaxed);
      unclaimed.store(static_cast<int>(tasks.size), std::memory_order_release);
    }
  };

  /// A task belongs to whoever counts `unclaimed` down. Only then is the rest of the mailbox read,
  /// so a helper that wakes late cannot see a finished call's task.
  void work(Mailbox& mailbox) {
    for (int left = mailbox.unclaimed; left > 0; left = mailbox.unclaimed) {
      if (!mailbox.unclaimed.compare_exchange_weak(left, left - 1)) continue;
      mailbox.task(mailbox.end - left);
      if (--mailbox.unfinished == 0) work_done_.notify();
    }
  }

  [[gnu::cold]] void start(int helpers) {
    stop();
    started_ = helpers;
    try {
      mailboxes_ = std::vector<Mailbox>(static_cast<std::size_t>(helpers));
      const Topology topology(own_cpus());
      for (int i = 0; i < helpers; ++i) {
        threads_.emplace_back([this, i, cpus = topology.place_of(i + 1, helpers + 1)] {
          bind_to(cpus);
          serve(nth(mailboxes_, i));
        });
      }
    } catch (const std::exception&) {
      return;  // The system has no more threads to give. Those that started do all the work.
    }
  }

  void serve(Mailbox& mailbox) {
    while (!stopping_) {
      work_posted_.wait([&] { return mailbox.unclaimed > 0 || stopping_; });
      work(mailbox);
    }
  }

  void stop() {
    stopping_ = true;
    work_posted_.notify();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    stopping_ = false;
  }

  const unsigned generation_;
  std::atomic_flag busy_;
  int started_ = 0;
  std::vector<std::thread> threads_;
  std::vector<Mailbox> mailboxes_;
  WorkPosted work_posted_;

  // Spinning and finishing helpers read these, so they are apart from what each call writes.
  alignas(cache_line_bytes) std::atomic<bool> stopping_{false};
  WorkDone work_done_;
};

}  // namespace tilewright::detail
