#pragma once

#include <functional>

#include "tilewright/device/graph/node.hpp"
#include "tilewright/epilogue/program.hpp"
#include "tilewright/runtime/context.hpp"

// The small operators that lie between an engine's products. A graph can record each of them. On an
// error, nothing has been written.

namespace tilewright::ops {

/// Writes the value of an epilogue that has no accumulator. Its arrays broadcast to the shape of
/// `out`, and may be `out` itself.
Status evaluate(const epilogue::Program& program, const AnyOutput& out,
                const Context& context = {});

/// Copies row `ids[i]` of the matrix `from` to row i of `to`, converting between types of floats.
Status gather_rows(const AnyArray& from, std::span<const Index> ids, const AnyOutput& to,
                   const Context& context = {});

/// Copies row i of the matrix `from` to row `ids[i]` of `to`, likewise. If an id repeats, each
/// element of that row comes from any of its sources.
Status scatter_rows(const AnyArray& from, std::span<const Index> ids, const AnyOutput& to,
                    const Context& context = {});

/// Work of the caller's own, in `count` items that are independent of one another.
struct RowWork {
  GraphArrays arrays;  ///< All that it reads and writes.
  Index count = 0;
  Index item_bytes = 0;  ///< Roughly what one item touches. It decides how many threads share them.
};

/// Calls `function` for ranges that cover the items, on several threads. It must call no operator.
Status for_each_range(const RowWork& work, const std::function<void(Range)>& function,
                      const Context& context = {});

}  // namespace tilewright::ops
