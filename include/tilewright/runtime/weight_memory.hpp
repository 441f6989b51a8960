#pragma once

#include "tilewright/runtime/topology.hpp"
#include "tilewright/runtime/workspace.hpp"

namespace tilewright::detail {

struct WeightArena;

/// Returns zeroed memory for packed weights. Those of up to a few huge pages are cut one after
/// another from a larger mapping, so that they lie in huge pages too. In small pages they would
/// take several times as long to fault in, and a miss of the TLB would break their streams every 4
/// KiB.
///
/// With several NUMA nodes each has its own mapping, so that a worker's slice is on its own node.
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
  return Buffer::allocate(bytes, "packed weights");
}

}  // namespace tilewright::detail
