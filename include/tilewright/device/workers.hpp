#pragma once

#include "tilewright/device/call_facts.hpp"
#include "tilewright/runtime/context.hpp"
#include "tilewright/runtime/trace.hpp"
#include "tilewright/runtime/workers.hpp"
#include "tilewright/runtime/workspace.hpp"

// The set-up that every operator's launch shares: threads, workspace and trace.

namespace tilewright::detail {

/// Calls `body(workers, memory)`. Without a `workspace`, the memory is `bytes` of the calling
/// thread's own. `facts()` is called only if the call is traced.
template <class Body>
Status with_workers(const Context& context, int count, Index bytes, std::byte* workspace,
                    FunctionRef<CallFacts()> facts, const Body& body) {
  TILEWRIGHT_TRY(check_not_recording());
  const Result<Executor*> executor = context.resolved_executor();
  TILEWRIGHT_TRY(executor.status());
  const Result<bool> traced = TraceFile::instance().wanted();
  TILEWRIGHT_TRY(traced.status());
  if (count == 0) return {};

  const auto run_in = [&](std::byte* memory) {
    std::vector<Timeline> timelines(*traced ? static_cast<std::size_t>(count) : 0);
    const Index begin = *traced ? Timeline::now() : 0;
    body(Workers{*executor, count, *traced ? timelines.data() : nullptr, context.chore}, memory);
    if (!*traced) return;
    const Index end = Timeline::now();
    CallFacts told = facts();
    Index counted = 0;
    for (const Timeline& timeline : timelines) counted += timeline.operations();
    told.keep(real(counted));
    TraceFile::instance().record(told.name, told.json(count), begin, end, timelines, told.link);
  };
  if (workspace == nullptr) return with_workspace(bytes, run_in);
  run_in(workspace);
  return {};
}

}  // namespace tilewright::detail
