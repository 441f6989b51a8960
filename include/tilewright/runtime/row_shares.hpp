#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/context.hpp"
#include "tilewright/runtime/workspace.hpp"

// Divides work that needs no plan among threads, such as packing or a norm's rows.

namespace tilewright::detail {

inline Index rows_of(const AnyArray& array) { return array.layout().batch_count() * array.rows(); }

/// Divides `count` items, in multiples of `granule`, among as many threads as their `bytes`
/// justify. Each thread gets `scratch_bytes` of its own, allocated before any starts. A large share
/// comes in several chunks, so that the call can be interrupted between them.
inline Status for_each_share(const Context& context, Index count, Index granule, Index bytes,
                             Index scratch_bytes, FunctionRef<void(Range, std::byte*)> function) {
  constexpr Index bytes_worth_a_task = Index{256} << 10;
  constexpr Index bytes_per_piece = Index{2} << 20;
  const Result<Executor*> executor = context.resolved_executor();
  TILEWRIGHT_TRY(executor.status());
  const Index tasks =
      std::clamp<Index>(bytes / bytes_worth_a_task, 1, std::max(1, (*executor)->concurrency()));
  const Index share = round_up(ceil_div(count, tasks), granule);
  const Index piece = bytes <= bytes_per_piece
                          ? share
                          : round_up(ceil_div(count, bytes / bytes_per_piece), granule);
  const Index pitch = round_up(scratch_bytes, cache_line_bytes);
  const auto deal = [&](std::byte* scratch) {
    (*executor)->run(static_cast<int>(tasks), [&](int task) {
      const Range own = Range{0, count}.part(task * share, share);
      for (Index first = 0; first < own.size; first += piece) {
        if (first > 0) check_interrupt();
        function(own.part(first, piece), scratch + task * pitch);
      }
    });
  };
  if (pitch > 0) return with_workspace(tasks * pitch, deal);
  deal(nullptr);
  return {};
}

inline Status for_each_share(const Context& context, Index count, Index granule, Index bytes,
                             FunctionRef<void(Range)> function) {
  return for_each_share(context, count, granule, bytes, 0,
                        [&](Range share, std::byte* /*scratch*/) { function(share); });
}

/// Calls `function(target, share, scratch)` for shares of `count` items, each of which touches
/// `bytes`.
template <class Function>
Status for_each_share_on_target(const Context& context, Index count, Index bytes,
                                Index scratch_bytes, const Function& function) {
  const Result<Isa> isa = AllTargets::choose(context.isa);
  TILEWRIGHT_TRY(isa.status());
  return for_each_share(
      context, count, 1, count * bytes, scratch_bytes, [&](Range share, std::byte* scratch) {
        on_target<AllTargets>(*isa, [&](auto target) { function(target, share, scratch); });
      });
}

template <class Function>
Status for_each_share_on_target(const Context& context, Index count, Index bytes,
                                const Function& function) {
  return for_each_share_on_target(
      context, count, bytes, 0,
      [&](auto target, Range share, std::byte* /*scratch*/) { function(target, share); });
}

}  // namespace tilewright::detail
