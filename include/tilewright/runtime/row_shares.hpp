#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/context.hpp"
#include "tilewright/runtime/workspace.hpp"

// Divides work that needs no plan among threads, such as packing or a norm's rows.

namespace tilewright::detail {

inline Index rows_of(const AnyArray& array) { return array.layout().batch_count() * array.rows(); }

/// Some items, divided in multiples of a granule among as many tasks as their `bytes` justify.
class RowShares {
 public:
  RowShares(Index count, Index granule, Index bytes, int threads, Index bytes_worth_a_task)
      : count_(count),
        granule_(granule),
        tasks_(std::clamp<Index>(std::min(bytes / bytes_worth_a_task, ceil_div(count, granule)), 1,
                                 std::max(threads, 1))),
        piece_(round_up(ceil_div(count, std::max<Index>(bytes >> 21, 1)), granule)) {}

  int tasks() const { return static_cast<int>(tasks_); }

  /// A large share comes in pieces of about 2 MiB, so that the call can be interrupted between
  /// them.
  void for_each_piece(int task, FunctionRef<void(Range)> function) const {
    const Range granules = tasks_of(task, tasks_, ceil_div(count_, granule_));
    const Range own = Range{0, count_}.part(granules.begin * granule_, granules.size * granule_);
    for (Index first = 0; first < own.size; first += piece_) {
      if (first > 0) check_interrupt();
      function(own.part(first, piece_));
    }
  }

 private:
  Index count_;
  Index granule_;
  Index tasks_;
  Index piece_;
};

/// Calls `function` for the RowShares of `count` items. Each thread gets `scratch_bytes` of its
/// own, allocated before any starts.
inline Status for_each_share(const Context& context, Index count, Index granule, Index bytes,
                             Index scratch_bytes, FunctionRef<void(Range, std::byte*)> function) {
  TILEWRIGHT_TRY(check_not_recording());
  const Result<Executor*> executor = context.resolved_executor();
  TILEWRIGHT_TRY(executor.status());
  const RowShares shares(count, granule, bytes, (*executor)->concurrency(), 256 << 10);
  const Index pitch = round_up(scratch_bytes, cache_line_bytes);
  const auto deal = [&](std::byte* scratch) {
    (*executor)->run(shares.tasks(), [&](int task) {
      shares.for_each_piece(task, [&](Range piece) { function(piece, scratch + task * pitch); });
    });
  };
  if (pitch > 0) return with_workspace(shares.tasks() * pitch, deal);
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
