#pragma once

#include "../recording.hpp"
#include "tilewright/runtime/row_shares.hpp"
#include "tilewright/tile/row.hpp"

// Helpers for the operators that work row by row.

namespace tilewright::ops::detail {

using tilewright::detail::for_each_share_on_target;
using tilewright::detail::rows_of;

/// Checks for floats with at least `rank` dimensions. An error quotes `shape` as the right form.
inline Status check_rows(std::string_view name, const AnyArray& array, int rank,
                         std::string_view shape) {
  TILEWRIGHT_TRY(tilewright::detail::check_array(name, array));
  if (array.layout().rank() >= rank) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(), "; it must be ", shape);
}

/// Checks that each of `numbers` is one of `count` rows.
inline Status check_row_numbers(std::string_view name, std::span<const Index> numbers,
                                Index count) {
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (numbers[i] >= 0 && numbers[i] < count) continue;
    return invalid_value(name, "[", i, "] is ", numbers[i],
                         "; it must be at least 0 and less than ", count);
  }
  return {};
}

/// Row work in a graph.
template <class Function>
class RowsNode final : public tilewright::detail::GraphNode {
 public:
  RowsNode(const tilewright::detail::RowShares& shares, Isa isa, Index scratch_bytes,
           const Function& function)
      : shares_(shares), isa_(isa), scratch_bytes_(scratch_bytes), function_(function) {}

  tilewright::detail::NodeNeeds needs() const override {
    return {.tasks = {shares_.tasks()}, .own_bytes = scratch_bytes_};
  }

  void run(int /*stage*/, int task, const tilewright::detail::TaskMemory& memory,
           tilewright::detail::Tracer tracer) override {
    tracer.enter(tilewright::detail::Phase::epilogue);
    shares_.for_each_piece(task, [&](Range piece) {
      tilewright::detail::on_target<AllTargets>(
          isa_, [&](auto target) { function_(target, piece, memory.own); });
    });
  }

 private:
  tilewright::detail::RowShares shares_;
  Isa isa_;
  Index scratch_bytes_;
  Function function_;
};

/// Does as `for_each_share_on_target`, or records that. `arrays()` gives the GraphArrays, and the
/// graph keeps a copy of `function`.
template <class Function>
Status run_rows(const Context& context, const auto& arrays, Index count, Index bytes,
                Index scratch_bytes, const Function& function) {
  if (recording == nullptr)
    return for_each_share_on_target(context, count, bytes, scratch_bytes, function);
  const Result<Isa> isa = AllTargets::choose(context.isa);
  TILEWRIGHT_TRY(isa.status());
  const Result<int> threads = context.resolved_threads();
  TILEWRIGHT_TRY(threads.status());
  // A graph's workers are already waiting, so much less work is worth sharing.
  const tilewright::detail::RowShares shares(count, 1, count * bytes, *threads, 8 << 10);
  recording->add(arrays(),
                 recording->make<RowsNode<Function>>(shares, *isa, scratch_bytes, function));
  return {};
}

template <class Function>
Status run_rows(const Context& context, const auto& arrays, Index count, Index bytes,
                const Function& function) {
  return run_rows(
      context, arrays, count, bytes, 0,
      [function](auto target, Range share, std::byte* /*scratch*/) { function(target, share); });
}

}  // namespace tilewright::ops::detail
