#pragma once

#include "tilewright/device/call_facts.hpp"
#include "tilewright/device/context.hpp"
#include "tilewright/runtime/trace.hpp"
#include "tilewright/runtime/workspace.hpp"

// What the launch of every operator does: threads, workspace and trace.

namespace tilewright::detail {

/// The workers of one launch.
struct Workers {
  Executor* executor;
  int count;
  Timeline* timelines;  ///< One for each, or null.

  /// One of them, for a launch of its own.
  static Workers alone(Tracer tracer) { return {nullptr, 1, tracer.timeline}; }

  /// Calls `function(worker, tracer)` for each.
  template <class Function>
  void run(const Function& function) const {
    // Captured by value, as each pointer that a worker follows is a miss in this core's cache.
    const auto task = [function, timelines = timelines](int worker) {
      const Tracer tracer{timelines != nullptr ? timelines + worker : nullptr};
      function(worker, tracer);
      tracer.enter(Phase::wait);
    };
    count == 1 ? task(0) : executor->run(count, task);
  }
};

/// Calls `body(workers, memory)`, with `bytes` of the calling thread's own if there is no
/// `workspace`. `facts()` is asked only for a trace.
template <class Body>
Status with_workers(const Context& context, int count, Index bytes, std::byte* workspace,
                    FunctionRef<CallFacts()> facts, const Body& body) {
  const Result<Executor*> executor = context.resolved_executor();
  TILEWRIGHT_TRY(executor.status());
  const Result<bool> traced = TraceFile::instance().wanted();
  TILEWRIGHT_TRY(traced.status());
  if (count == 0) return {};

  const auto run_in = [&](std::byte* memory) {
    std::vector<Timeline> timelines(*traced ? static_cast<std::size_t>(count) : 0);
    const Index begin = *traced ? Timeline::now() : 0;
    body(Workers{*executor, count, *traced ? timelines.data() : nullptr}, memory);
    if (!*traced) return;
    const Index end = Timeline::now();
    const CallFacts told = facts();
    TraceFile::instance().record(told.name, told.json(count), begin, end, timelines);
  };
  if (workspace == nullptr) return with_workspace(bytes, run_in);
  run_in(workspace);
  return {};
}

}  // namespace tilewright::detail
