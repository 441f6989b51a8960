#pragma once

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <new>

#include "tilewright/core/status.hpp"
#include "tilewright/runtime/cpu_allowance.hpp"
#include "tilewright/runtime/fork.hpp"
#include "tilewright/runtime/worker_threads.hpp"

namespace tilewright {

inline constexpr int max_threads = 4096;

/// Threads that spin briefly between calls and then sleep. They start at the first call that needs
/// them, in the child of a fork too.
///
/// It serves one caller at a time. A call that finds it busy, from another thread or from inside a
/// task, runs on its own thread: that keeps the cores full without crowding them.
class ThreadPool final : public Executor {
 public:
  /// `threads` counts the caller.
  explicit ThreadPool(int threads) { resize(threads); }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  ~ThreadPool() override {
    if (is_ours(worker_threads_)) delete worker_threads_;
  }

  /// Takes effect at the next call. Safe while calls run.
  void resize(int threads) { threads_ = std::clamp(threads, 1, max_threads); }

  int concurrency() const override { return threads_; }

  void run(int count, TaskRef task) override {
    const int helpers = threads_ - 1;
    detail::WorkerThreads* threads = count > 1 && helpers > 0 ? own_threads() : nullptr;
    if (threads == nullptr || !threads->try_run(helpers, count, task))
      SerialExecutor{}.run(count, task);
  }

 private:
  static bool is_ours(const detail::WorkerThreads* threads) {
    return threads != nullptr && threads->generation() == detail::fork_generation();
  }

  /// Helpers from before a fork are abandoned, not destroyed: their locks may be held by threads
  /// that do not exist here.
  detail::WorkerThreads* own_threads() {
    detail::WorkerThreads* threads = worker_threads_;
    if (is_ours(threads)) return threads;
    auto* fresh = new (std::nothrow) detail::WorkerThreads(detail::fork_generation());
    if (worker_threads_.compare_exchange_strong(threads, fresh)) return fresh;
    delete fresh;
    return threads;
  }

  std::atomic<int> threads_{1};
  std::atomic<detail::WorkerThreads*> worker_threads_{nullptr};
};

namespace detail {

[[gnu::cold]] inline Result<int> default_thread_count() {
  const char* variable = std::getenv("TILEWRIGHT_NUM_THREADS");
  if (variable == nullptr || *variable == '\0') return allowed_cpus();
  const std::string_view text(variable);
  int threads = 0;
  const char* end = std::from_chars(text.begin(), text.end(), threads).ptr;
  if (end == text.end() && threads >= 1 && threads <= max_threads) return threads;
  return invalid_value("TILEWRIGHT_NUM_THREADS is '", text,
                       "'; it must be a whole number from 1 to ", max_threads);
}

struct SharedPool {
  const Result<int> initial = default_thread_count();
  std::atomic<bool> usable{initial.ok()};
  ThreadPool pool{initial.ok() ? *initial : 1};
};

/// Never destroyed, so that operators still work while the process exits.
inline SharedPool& shared_pool() {
  static auto* const instance = new SharedPool;
  return *instance;
}

/// Overrides this thread's default executor, so that a host such as PyTorch can lend its threads.
inline thread_local Executor* lent_executor = nullptr;

}  // namespace detail

/// The pool that operators use unless given an executor. It has TILEWRIGHT_NUM_THREADS threads, or
/// else `allowed_cpus()`.
inline Result<Executor*> default_executor() {
  if (detail::lent_executor != nullptr) return detail::lent_executor;
  detail::SharedPool& shared = detail::shared_pool();
  if (!shared.usable) return shared.initial.status();
  return &shared.pool;
}

inline Status set_num_threads(Index threads) {
  if (threads < 1 || threads > max_threads) {
    return invalid_value("the thread count is ", threads, "; it must be from 1 to ", max_threads);
  }
  detail::shared_pool().pool.resize(static_cast<int>(threads));
  detail::shared_pool().usable = true;
  return {};
}

inline Result<int> get_num_threads() {
  const Result<Executor*> executor = default_executor();
  if (!executor.ok()) return executor.status();
  return (*executor)->concurrency();
}

}  // namespace tilewright
