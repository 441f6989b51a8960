#pragma once

#include <optional>

#include "tilewright/arch/isa.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright {

/// Where an operator runs. What is not given is the process's default.
struct Context {
  /// Borrowed. Null means `default_executor()`.
  Executor* executor = nullptr;

  /// A cap on the instruction set, in place of TILEWRIGHT_ISA.
  std::optional<Isa> isa{};

  Result<Executor*> resolved_executor() const {
    return executor != nullptr ? executor : default_executor();
  }
};

}  // namespace tilewright
