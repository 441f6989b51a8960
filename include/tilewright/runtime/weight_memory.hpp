#pragma once

#include "tilewright/runtime/row_shares.hpp"
#include "tilewright/runtime/topology.hpp"

namespace tilewright::detail {

struct WeightArena;

/// Returns zeroed memory for packed weights. Those of up to a few huge pages are cut one after
/// another from a larger mapping, so that they lie in huge pages too. In small pages they would
/// take several times as long to fault in, and a miss of the TLB would break their streams every 4
/// KiB.
///
/// With several NUMA nodes each has its own mapping, so that a worker's slice is on its own node.
/// A page lies on one node, so the pages are small unless each node's part is many huge ones.
inline Result<Buffer> allocate_weights(Index bytes) {
  constexpr Index least_bytes = Index{64} << 10;
  constexpr Index most_bytes = 16 * huge_page_bytes;
  Buffer* const arena = kept_workspace<WeightArena>();
  if (arena != nullptr && bytes >= least_bytes && bytes <= most_bytes && numa_nodes() == 1) {
    if (arena->size() < bytes + huge_page_bytes) {
      Result<Buffer> fresh = Buffer::allocate(4 * most_bytes, "packed weights");
      *arena = fresh.ok() ? std::move(*fresh) : Buffer();
    }
    if (arena->size() > 0) return arena->split(bytes);
  }
  Result<Buffer> own = Buffer::allocate(bytes, "packed weights");
  if (own.ok() && numa_nodes() > 1 && bytes < 8 * huge_page_bytes * numa_nodes())
    own->use_small_pages();
  return own;
}

/// Calls `fill` for shares of a weight's `rows`, which take `bytes`. The thread that first touches
/// a page decides its node, so with several nodes even a small weight is shared among all threads.
inline Status fill_weights(const Context& context, Index rows, Index granule, Index bytes,
                           FunctionRef<void(Range)> fill, Index nodes = numa_nodes()) {
  constexpr Index enough_for_any_pool = Index{1} << 28;
  return for_each_share(context, rows, granule,
                        nodes > 1 ? std::max(bytes, enough_for_any_pool) : bytes, fill);
}

}  // namespace tilewright::detail
