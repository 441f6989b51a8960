#pragma once

#include "tilewright/core/scope_exit.hpp"
#include "tilewright/device/graph/keeper.hpp"
#include "tilewright/device/graph/layout.hpp"
#include "tilewright/runtime/allocation.hpp"

namespace tilewright {

/// What a replay does on the graph's threads, counted from its plan. No share is assumed to move to
/// a worker that is ahead.
struct GraphCounts {
  Index launches = 0;  ///< It is 1, unless some call runs between launches.

  /// How often the worker that waits most must wait for another.
  Index synchronizations = 0;

  /// The bytes of weights that each thread reads. A MoE is taken to use as many experts as it can.
  std::vector<double> worker_bytes{};

  /// The mean thread's bytes, over the sum for each stage of its busiest thread's.
  double balance = 1;

  Index scratch_bytes = 0;

  /// Adds up `worker_bytes` for each of `nodes` NUMA nodes with equally many threads.
  std::vector<double> node_bytes(Index nodes) const {
    std::vector<double> sums(static_cast<std::size_t>(std::max<Index>(nodes, 1)));
    for (std::size_t i = 0; i < worker_bytes.size(); ++i)
      sums[i * sums.size() / worker_bytes.size()] += worker_bytes[i];
    return sums;
  }
};

/// Operator calls that are recorded once, and replayed as one launch. docs/graph.md describes it.
///
/// A recorded call is checked and planned, and does not run. The graph keeps its packed weights,
/// its PagedKVCache and its options. It borrows any Tuning, and the arrays and lists of indices,
/// which it reads anew in each replay. One thread at a time may use a graph.
class Graph {
 public:
  /// Of the context, only the executor counts: replays run on it.
  explicit Graph(const Context& context = {}) : context_{context.executor} {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  ~Graph() {
    if (is_recording()) detail::recording = nullptr;
  }

  /// From now on, the ready operators that this thread calls are added to the graph.
  Status begin() {
    if (detail::recording != nullptr)
      return invalid_value("a graph is already recording on this thread");
    TILEWRIGHT_TRY(acquire());
    begun_ = mark();
    detail::recording = this;
    return {};
  }

  /// Ends the recording. If it is not to be `kept`, the graph is left as it was before `begin`.
  Status end(bool kept = true) {
    if (!is_recording()) return invalid_value("the graph is not recording on this thread");
    detail::recording = nullptr;
    const detail::ScopeExit release([&] { is_busy_.clear(std::memory_order_release); });
    Status status;
    if (kept) status = detail::catching_refusal([&] { return lay_out(); });
    if (!kept || !status.ok()) go_back_to(begun_);
    return status;
  }

  /// Records the calls that `calls()` makes. If it fails or throws, none of them is kept.
  Status record(FunctionRef<Status()> calls) {
    TILEWRIGHT_TRY(begin());
    const detail::ScopeExit abandon([&] {
      if (is_recording()) static_cast<void>(end(false));
    });
    TILEWRIGHT_TRY(detail::catching_allocation(calls));
    return end();
  }

  bool is_recording() const { return detail::recording == this; }

  /// Runs the recorded calls, with the same bits as if they were made one by one. If an index that
  /// the caller has set is out of range, nothing has been written.
  Status replay() {
    return using_layout([&] {
      for (const std::function<Status()>& check : checks_) TILEWRIGHT_TRY(check());
      TILEWRIGHT_TRY(lay_out());
      // A run that does not end leaves its counters in disorder.
      std::optional<detail::GraphLayout> running = std::exchange(layout_, std::nullopt);
      TILEWRIGHT_TRY(running->run(context_));
      layout_ = std::move(running);
      return Status();
    });
  }

  Result<GraphCounts> counts() {
    GraphCounts counts;
    TILEWRIGHT_TRY(using_layout([&] {
      TILEWRIGHT_TRY(lay_out());
      counts.worker_bytes.resize(static_cast<std::size_t>(*context_.resolved_threads()));
      counts.scratch_bytes = layout_->bytes();
      double longest = 0;
      layout_->for_each_launch([&](const detail::StageLaunch& launch, bool has_call) {
        counts.launches += (launch.workers() > 0 ? 1 : 0) + (has_call ? 1 : 0);
        counts.synchronizations += launch.synchronizations();
        longest += launch.count_bytes(counts.worker_bytes);
      });
      if (longest > 0)
        counts.balance =
            counts.node_bytes(1)[0] / detail::real(std::ssize(counts.worker_bytes)) / longest;
      return Status();
    }));
    return counts;
  }

  // The rest is for operators that record themselves.

  /// Calls a function that records one operator in several parts. If it fails, none of them stays.
  Status all_or_none(FunctionRef<Status()> call) {
    const Mark before = mark();
    Status status = detail::catching_allocation(call);
    if (!status.ok() && is_recording()) go_back_to(before);
    return status;
  }

  /// Returns a copy of `value` that lasts as long as the graph.
  template <class T>
  std::remove_cvref_t<T>& keep(T&& value) {
    return make<std::remove_cvref_t<T>>(std::forward<T>(value));
  }

  /// Returns the latest kept T that `matches`, or null. Calls can share a plan or memory so.
  template <class T>
  T* find_kept(const auto& matches) const {
    return kept_.find<T>(matches);
  }

  /// Constructs a T that lasts as long as the graph.
  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    return kept_.make<T>(std::forward<Arguments>(arguments)...);
  }

  /// Adds a kept node that uses only `arrays`.
  void add(GraphArrays arrays, detail::GraphNode& node) {
    add_entry({std::move(arrays), &node, {}, 0, kept_.take_latest()});
  }

  /// Adds a function that one worker calls within the launch. It must call no operator.
  void add_task(GraphArrays arrays, std::function<Status()> task) {
    add(std::move(arrays), make<TaskNode>(std::move(task)));
  }

  /// Adds a function that runs between two launches, on the calling thread. It may call operators.
  void add_call(GraphArrays arrays, std::function<Status()> call) {
    add_entry({std::move(arrays), nullptr, std::move(call), 0, {}});
  }

  /// Adds a check of the indices that `indices` reads. It runs before the launch, or else as soon
  /// as the calls that may write them have ended. Unless the graph computes them, it also runs now.
  Status add_check(const GraphArrays& indices, std::function<Status()> check) {
    const bool is_computed = writes(indices);
    if (!is_computed) TILEWRIGHT_TRY(check());
    if (is_computed ||
        std::ranges::any_of(entries_, &GraphArrays::is_unknown, &detail::Recorded::arrays)) {
      add_task(indices.as_written(), check);  // So the calls that use them wait for it.
      entries_.back().only_checks = true;
    }
    if (!is_computed) checks_.push_back(std::move(check));
    return {};
  }

  /// Adds a function that runs before the launch, and may change the memory that nodes need.
  void add_planning(std::function<Status()> plan) { checks_.push_back(std::move(plan)); }

  /// Whether a recorded call is known to write anything that `arrays` reads.
  bool writes(const GraphArrays& arrays) const {
    return std::ranges::any_of(entries_, [&](const detail::Recorded& entry) {
      return !entry.only_checks && entry.arrays.feeds(arrays);
    });
  }

 private:
  struct TaskNode final : detail::GraphNode {
    std::function<Status()> task;

    explicit TaskNode(std::function<Status()> function) : task(std::move(function)) {}
    detail::NodeNeeds needs() const override { return {{1}}; }
    void run(int /*stage*/, int /*task*/, const detail::TaskMemory& /*memory*/,
             detail::Tracer /*tracer*/) override {
      detail::require_ok(task());
    }
  };

  struct Mark {
    std::size_t entries = 0;
    std::size_t checks = 0;
    std::size_t kept = 0;
  };

  Mark mark() const { return {entries_.size(), checks_.size(), kept_.size()}; }

  void go_back_to(const Mark& earlier) {
    layout_.reset();
    entries_.resize(earlier.entries);
    checks_.resize(earlier.checks);
    kept_.truncate(earlier.kept);
  }

  void add_entry(detail::Recorded entry) {
    entry.after = std::ssize(entries_);
    while (entry.after > 0 &&
           !detail::nth(entries_, entry.after - 1).arrays.conflicts(entry.arrays))
      --entry.after;
    layout_.reset();
    entries_.push_back(std::move(entry));
  }

  Status acquire() {
    if (!is_busy_.test_and_set(std::memory_order_acquire)) return {};
    return invalid_value("the graph is recording or running; it serves one call at a time");
  }

  Status using_layout(FunctionRef<Status()> use) {
    TILEWRIGHT_TRY(acquire());
    const detail::ScopeExit release([&] { is_busy_.clear(std::memory_order_release); });
    TILEWRIGHT_TRY(detail::check_not_recording());
    return detail::catching_refusal(use);
  }

  Status lay_out() {
    const Result<int> threads = context_.resolved_threads();
    TILEWRIGHT_TRY(threads.status());
    if (layout_ && layout_->serves(*threads)) return {};
    layout_.reset();
    Result<detail::GraphLayout> made = detail::GraphLayout::of(entries_, *threads);
    if (made.ok()) layout_ = std::move(*made);
    return made.status();
  }

  Context context_;
  detail::Keeper kept_;
  std::vector<detail::Recorded> entries_;
  std::vector<std::function<Status()>> checks_;
  std::optional<detail::GraphLayout> layout_;
  Mark begun_;
  std::atomic_flag is_busy_;
};

namespace detail {

/// Returns `value` itself, or if there is a graph, its copy there.
template <class T>
const T& kept_by(Graph* graph, const T& value) {
  return graph != nullptr ? graph->keep(value) : value;
}

template <class T>
void kept_by(Graph* graph, const T&& value) = delete;

}  // namespace detail
}  // namespace tilewright
