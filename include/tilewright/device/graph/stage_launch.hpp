#pragma once

#include <bit>
#include <numeric>
#include <thread>

#include "tilewright/core/interrupt.hpp"
#include "tilewright/device/graph/arrival_tree.hpp"
#include "tilewright/device/graph/node.hpp"
#include "tilewright/runtime/weight_streams.hpp"

namespace tilewright::detail {

/// One stage of a node, as a launch runs it.
struct Stage {
  GraphNode* node;
  int number;
  int tasks;
  Index after;  ///< How many of the launch's stages must have ended before it begins.
  std::byte* counters;
  std::byte* shared;
  std::span<const std::byte> state;  ///< What the graph keeps for the node.
};

/// Brings the first weights of a worker's next task into its caches, a little at a time. It loads
/// them, because a core drops prefetches that come faster than memory answers.
class WeightPrefetcher {
 public:
  explicit WeightPrefetcher(Index streams) : streams_(streams) {}

  void aim(std::span<const std::byte> weights) {
    if (weights.data() == first_) return;
    constexpr Index most_bytes = Index{1} << 20;
    first_ = weights.data();
    apart_ = round_down(std::ssize(weights) / streams_, cache_line_bytes);
    length_ = std::min(apart_, most_bytes / streams_);
    done_ = 0;
  }

  /// Fetches the next few lines of each stream, and returns false if there are none.
  bool advance() {
    const Range own = Range{0, length_}.part(done_, 16 * cache_line_bytes / streams_);
    for (Index offset = own.begin; offset < own.end(); offset += cache_line_bytes) {
      for (Index stream = 0; stream < streams_; ++stream)
        arch::keep_computed(static_cast<Index>(first_[stream * apart_ + offset]));
    }
    done_ += own.size;
    return own.size > 0;
  }

 private:
  Index streams_;
  const std::byte* first_ = nullptr;
  Index apart_ = 0;
  Index length_ = 0;
  Index done_ = 0;
};

/// Runs a list of stages in one launch. Each worker has its own list of tasks, the same in every
/// run, and waits before one for the last stage that it needs, and for all before that.
///
/// An executor need not run its tasks at once. So a worker that has waited for long takes the tasks
/// of the awaited stage from those that have not begun them, and one worker can finish the launch.
class StageLaunch {
 public:
  StageLaunch(std::vector<Stage> stages, int threads) : stages_(std::move(stages)) {
    Index counters = 0;
    int widest = 0;
    for (const Stage& stage : stages_) {
      counters += ArrivalTree::counters_for(stage.tasks);
      widest = std::max(widest, stage.tasks);
    }
    counters_ = std::vector<Counter>(static_cast<std::size_t>(counters));
    for (Counter* next = counters_.data(); const Stage& stage : stages_)
      arrivals_.emplace_back(std::exchange(next, next + ArrivalTree::counters_for(stage.tasks)),
                             stage.tasks);
    lists_ = std::vector<TaskList>(static_cast<std::size_t>(std::min(widest, threads)));
    for (int worker = 0; worker < workers(); ++worker)
      nth(lists_, worker).tasks = tasks_for(worker);
  }

  int workers() const { return static_cast<int>(lists_.size()); }

  /// Runs every stage. Each worker has `own_bytes` of `own`. After an exception, the launch must
  /// not be run again.
  void run(const Workers& workers, std::byte* own, Index own_bytes) {
    ++round_;
    for (TaskList& list : lists_) list.claimed.store(0, std::memory_order_relaxed);
    workers.run([this, own, own_bytes](int worker, Tracer tracer) {
      try {
        Runner(*this, worker, own + worker * own_bytes, tracer).run();
      } catch (...) {
        std::atomic_ref(has_failed_).store(true, std::memory_order_relaxed);
        throw;
      }
    });
  }

  /// How often the worker that waits most must wait for another.
  Index synchronizations() const {
    Index most = 0;
    for (const TaskList& list : lists_) {
      std::vector<Index> own(stages_.size());
      for (const Task& task : list.tasks) ++nth(own, task.stage);
      Index count = 0;
      for (Index ended = 0; const Task& task : list.tasks) {
        bool waits = false;
        for (; ended < nth(stages_, task.stage).after; ++ended)
          waits = waits || nth(own, ended) < nth(stages_, ended).tasks;
        count += waits ? 1 : 0;
      }
      most = std::max(most, count);
    }
    return most;
  }

  /// Adds each worker's bytes of weights to `bytes`, which has a place for each thread. Returns the
  /// sum over the stages of the most that a worker reads in each.
  double count_bytes(std::span<double> bytes) const {
    std::vector<double> most(stages_.size());
    for (int worker = 0; worker < workers(); ++worker) {
      std::vector<double> own(stages_.size());
      for (const Task& task : nth(lists_, worker).tasks) {
        nth(own, task.stage) += task.bytes;
        nth(most, task.stage) = std::max(nth(most, task.stage), nth(own, task.stage));
        nth(bytes, worker * std::ssize(bytes) / workers()) += task.bytes;
      }
    }
    return std::accumulate(most.begin(), most.end(), 0.0);
  }

 private:
  struct Task {
    Index stage;
    int number;
    double bytes;
    std::span<const std::byte> coming;  ///< Its first weights, or else those of a later task.
  };

  struct alignas(cache_line_bytes) TaskList {
    std::atomic<std::size_t> claimed{0};
    std::vector<Task> tasks;
  };

  std::vector<Task> tasks_for(int worker) const {
    std::vector<Task> tasks;
    for (Index position = 0; const Stage& stage : stages_) {
      const Range own = tasks_of(worker, workers(), stage.tasks);
      for (auto number = static_cast<int>(own.begin); number < own.end(); ++number) {
        const Footprint weights = stage.node->footprint(stage.number, number);
        tasks.push_back({position, number, weights.bytes, weights.first});
      }
      ++position;
    }
    for (Index i = std::ssize(tasks) - 2; i >= 0; --i) {
      if (nth(tasks, i).coming.empty()) nth(tasks, i).coming = nth(tasks, i + 1).coming;
    }
    return tasks;
  }

  /// One worker in one run.
  class Runner {
   public:
    Runner(StageLaunch& launch, int number, std::byte* own, Tracer tracer)
        : launch_(launch),
          number_(static_cast<std::size_t>(number)),
          own_(own),
          tracer_(tracer),
          prefetcher_(launch.streams_) {}

    void run() {
      TaskList& list = launch_.lists_[number_];
      for (std::size_t next = 0; (next = list.claimed) < list.tasks.size();) {
        const Task& task = list.tasks[next];
        const Stage& stage = nth(launch_.stages_, task.stage);
        // The last step's weights have pushed it out of the caches.
        for (std::size_t i = 0; i < stage.state.size(); i += cache_line_bytes)
          __builtin_prefetch(&stage.state[i]);
        prefetcher_.aim(task.coming);
        for (; ended_ < stage.after; ++ended_) {
          if (!wait()) return;
        }
        try_task(list, next);
      }
    }

   private:
    /// Runs a task, unless another worker has claimed it.
    bool try_task(TaskList& list, std::size_t position) {
      const Task& task = list.tasks[position];
      if (!list.claimed.compare_exchange_strong(position, position + 1)) return false;
      const Stage& stage = nth(launch_.stages_, task.stage);
      stage.node->run(stage.number, task.number, {stage.counters, stage.shared, own_}, tracer_);
      nth(launch_.arrivals_, task.stage).arrive(task.number);
      tracer_.enter(Phase::wait);
      return true;
    }

    /// Waits for stage `ended_`, and returns false if the launch has failed.
    bool wait() {
      constexpr Index patience = 1024;  // This many polls take tens of microseconds.
      const ArrivalTree& arrivals = nth(launch_.arrivals_, ended_);
      for (Index polls = 0; !arrivals.has_ended(launch_.round_);) {
        if (is_helping_ && (is_helping_ = help())) continue;
        if (prefetcher_.advance()) continue;
        spin_hint();
        if (++polls < patience || polls % 128 != 0) continue;
        if (std::atomic_ref(launch_.has_failed_).load(std::memory_order_relaxed)) return false;
        check_interrupt();
        is_helping_ = polls % patience == 0 && help();
        if (!is_helping_) std::this_thread::yield();
      }
      return true;
    }

    /// Runs the tasks of stage `ended_` that nobody has begun, the nearest first, and returns
    /// whether there were any.
    bool help() {
      bool helped = false;
      std::vector<TaskList>& lists = launch_.lists_;
      for (std::size_t distance = 0; distance < std::bit_ceil(lists.size()); ++distance) {
        if ((number_ ^ distance) >= lists.size()) continue;
        TaskList& list = lists[number_ ^ distance];
        const std::size_t next = list.claimed;
        if (next < list.tasks.size() && list.tasks[next].stage == ended_)
          helped = try_task(list, next) || helped;
      }
      return helped;
    }

    StageLaunch& launch_;
    std::size_t number_;
    std::byte* own_;
    Tracer tracer_;
    WeightPrefetcher prefetcher_;
    Index ended_ = 0;  ///< How many stages are known to have ended.
    bool is_helping_ = false;
  };

  std::vector<Stage> stages_;
  std::vector<Counter> counters_;
  std::vector<ArrivalTree> arrivals_;
  std::vector<TaskList> lists_;
  Index streams_ = weight_streams().count;
  Index round_ = 0;
  bool has_failed_ = false;
};

}  // namespace tilewright::detail
