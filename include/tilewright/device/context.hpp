#pragma once

#include <atomic>
#include <optional>

#include "tilewright/arch/isa.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright {
namespace detail {
inline std::atomic<bool> batch_invariant{false};
}

/// While it is on, a row's bits depend neither on the other rows nor on the number of threads.
inline void set_batch_invariant(bool on) { detail::batch_invariant = on; }
inline bool is_batch_invariant() { return detail::batch_invariant; }

/// Where and how an operator runs. What is not given is the process's default.
struct Context {
  /// Borrowed. Null means `default_executor()`.
  Executor* executor = nullptr;

  /// A cap on the instruction set, in place of TILEWRIGHT_ISA.
  std::optional<Isa> isa{};

  /// In place of `set_batch_invariant`.
  std::optional<bool> batch_invariant{};

  Result<Executor*> resolved_executor() const {
    return executor != nullptr ? executor : default_executor();
  }

  bool resolved_batch_invariant() const { return batch_invariant.value_or(is_batch_invariant()); }
};

}  // namespace tilewright
