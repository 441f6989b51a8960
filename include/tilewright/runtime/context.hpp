#pragma once

#include <atomic>
#include <optional>

#include "tilewright/arch/isa.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright {

class Graph;

namespace detail {

/// The graph that is recording this thread's calls of the ready operators, if any.
inline constinit thread_local Graph* recording = nullptr;

/// Keeps work that a graph cannot replay from running once, unnoticed, while the graph records.
inline Status check_not_recording() {
  if (recording == nullptr) [[likely]]
    return {};
  return invalid_value(
      "a graph is recording, and cannot record this call; make it before or after the recording");
}

inline std::atomic<bool> batch_invariant{false};
inline std::atomic<bool> fast_math{false};

}  // namespace detail

/// While it is on, a row's bits depend neither on the other rows nor on the number of threads.
inline void set_batch_invariant(bool on) { detail::batch_invariant = on; }
inline bool is_batch_invariant() { return detail::batch_invariant; }

/// While it is on, and where the CPU has bf16 units, a product of floats, or of floats and
/// quantised weights, may round its operands to bf16 to use them. It concerns the ready operators,
/// and compositions that have FastMath.
inline void set_fast_math(bool on) { detail::fast_math = on; }
inline bool is_fast_math() { return detail::fast_math; }

/// Where and how an operator runs. What is not given is the process's default.
struct Context {
  /// Borrowed. Null means `default_executor()`.
  Executor* executor = nullptr;

  /// A cap on the instruction set, in place of TILEWRIGHT_ISA.
  std::optional<Isa> isa{};

  /// Overrides `set_batch_invariant`.
  std::optional<bool> batch_invariant{};

  /// Overrides `set_fast_math`.
  std::optional<bool> fast_math{};

  /// Borrowed. The workers of a product, an FFN or a MoE call it between tiles.
  const ProgressCallback* chore = nullptr;

  Result<Executor*> resolved_executor() const {
    return executor != nullptr ? executor : default_executor();
  }

  /// How many workers the executor can keep busy.
  Result<int> resolved_threads() const {
    const Result<Executor*> resolved = resolved_executor();
    TILEWRIGHT_TRY(resolved.status());
    return std::clamp((*resolved)->concurrency(), 1, max_threads);
  }

  bool resolved_batch_invariant() const { return batch_invariant.value_or(is_batch_invariant()); }
  bool resolved_fast_math() const { return fast_math.value_or(is_fast_math()); }

  /// Returns a context that keeps today's modes, whatever the process sets later.
  Context settled() const {
    return {executor, isa, resolved_batch_invariant(), resolved_fast_math()};
  }
};

}  // namespace tilewright
