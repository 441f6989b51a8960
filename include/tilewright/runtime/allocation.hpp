#pragma once

#include <new>
#include <stdexcept>

#include "tilewright/core/status.hpp"

namespace tilewright::detail {

/// Returns `function()`, or an out-of-memory error if a standard container could not grow.
template <class Function>
auto catching_allocation(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (const std::bad_alloc&) {
  } catch (const std::length_error&) {
  }
  return Status(StatusCode::out_of_memory, "could not allocate the call's tables");
}

/// As `catching_allocation`, and returns a Refusal's status too.
template <class Function>
auto catching_refusal(const Function& function) -> decltype(function()) {
  try {
    return catching_allocation(function);
  } catch (const Refusal& refusal) {
    return refusal.status;
  }
}

}  // namespace tilewright::detail
