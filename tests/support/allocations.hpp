#pragma once

#include <functional>

#include "support/matrix.hpp"

// A program that links allocations.cpp has its calls of mmap and operator new counted.

namespace tilewright::test {

Index allocations_so_far();

/// What `call` returns if this thread's allocation of that number fails. `reached` says if one did.
Status with_failing_allocation(Index number, const std::function<Status()>& call, bool& reached);

/// Calls `call` over and over, each time on a new thread, and fails its first allocation, then its
/// second, and so on until it needs no more. `check` gets each status. Returns how many failed.
Index with_each_allocation_failing(const std::function<Status()>& call,
                                   const std::function<void(const Status&)>& check);

}  // namespace tilewright::test
